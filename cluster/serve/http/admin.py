"""The routes that change the pool. Their paths and parameters are vLLM's, and SGLang's for the weights."""

import json
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from shardstep.cluster.api.change import Change, ChangeKind
from shardstep.cluster.api.errors import InvalidRequest, brief, describe
from shardstep.cluster.openai.fields import Json, malformed, naming_fields, read_object, refuse_the_rest
from shardstep.cluster.serve.common.gateway import Gateway
from shardstep.cluster.serve.http.body import read_body
from shardstep.cluster.serve.http.errors import json_response

_PATHS: dict[str, ChangeKind] = {
    "/update_weights_from_disk": "update_weights",
    "/pause": "pause",
    "/resume": "resume",
    "/sleep": "sleep",
    "/wake_up": "wake",
    "/reset_prefix_cache": "reset_prefix_cache",
    "/v1/load_lora_adapter": "load_adapter",
    "/v1/unload_lora_adapter": "unload_adapter",
}
_TEXT_FIELDS: dict[ChangeKind, dict[str, str]] = {
    "update_weights": {"model_path": "the path of a folder"},
    "load_adapter": {"lora_name": "text", "lora_path": "the path of a folder, or a hub name"},
    "unload_adapter": {"lora_name": "text"},
}
_FIELD_NAMES = {"source": "model_path", "path": "lora_path", "name": "lora_name", "adapter": "lora_name"}
_NEUTRAL = {"load_format": ("auto", "safetensors"), "flush_cache": (True,), "load_inplace": (False,)}


def admin_routes(gateway: Gateway) -> list[Route]:
    return [Route(path, partial(_change, gateway, kind), methods=["POST"]) for path, kind in _PATHS.items()]


async def _change(gateway: Gateway, kind: ChangeKind, request: Request) -> Response:
    """It takes no place in the queue, which a paused pool may have filled."""
    caller = gateway.authenticate(f"POST {request.scope['path']}", request.headers, request.state.access, True)
    with gateway.holding(request.state.carrying_call(caller.owner)), naming_fields(_FIELD_NAMES):
        body = _parse(await read_body(request, lambda _: None))
        if (mode := request.query_params.get("mode", "wait")) not in ("wait", "abort"):
            raise InvalidRequest(f"mode must be wait or abort, not {brief(mode)}.", "mode")
        if not isinstance(aborts := body.get("abort_all_requests", False), bool):
            raise malformed("abort_all_requests", "true or false", aborts)
        wanted = _TEXT_FIELDS.get(kind, {})
        refuse_the_rest(body, {"abort_all_requests", *wanted}, _NEUTRAL)
        for name, what in wanted.items():
            if not isinstance(body.get(name), str):
                raise malformed(name, what, body.get(name))
        source = next((body[name] for name in wanted if name.endswith("_path")), ())
        version = await gateway.change(Change(kind, mode == "wait" and not aborts, source, body.get("lora_name", "")))
    return json_response({"success": True, "weights_version": version})


def _parse(data: bytearray) -> Json:
    try:
        return read_object(json.loads(data or "{}"))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not JSON: {describe(error)}.") from None
