"""A job's LoRA adapters: which files they are, and which of them an OpenAI line asks for."""

from collections.abc import Collection, Mapping

from shardstep.cluster.api.errors import InvalidOption, InvalidRequest, ShardstepError, brief
from shardstep.cluster.changes.adapter_files import read_adapter


class JobAdapters:
    def __init__(self, sources: Mapping[str, str], default: str | None) -> None:
        """`default` is for the rows that name none."""
        if default is not None and default not in sources:
            raise InvalidOption(f"--use-adapter names {brief(default)}, and no --adapter NAME=PATH has that name.")
        self._sources, self._default = sources, default
        self.settings = self._describe()
        """What may not change when the job resumes."""

    def check_unchanged(self) -> None:
        """Call it once the pool has read the files too. A trainer may have saved new ones in between."""
        for name, files in self._describe().items():
            if files != self.settings[name]:
                raise ShardstepError(f"The files of {name} changed while the job was starting. No row was computed.")

    def choose(self, model: object, model_names: Collection[str]) -> str | None:
        """In a job with adapters and no default, an unknown `model` may be a mistyped one. So the pool refuses it."""
        if not isinstance(model, str) or model in model_names:
            return None
        return model if model in self._sources or (self._sources and self._default is None) else None

    def _describe(self) -> dict[str, str]:
        settings = {}
        for name, source in self._sources.items():
            try:
                settings[f"the adapter {name}"] = f"files with the digest {read_adapter(source).digest[:16]}"
            except InvalidRequest as error:
                raise InvalidOption(f"Cannot use the adapter {brief(name)}. {error}") from None
        return settings
