"""Filling the room that a plan has for drafts, so that all ranks verify the same ones."""

from array import array

from shardstep.engine.collectives.interface import Collectives
from shardstep.engine.core.messages import NO_TOKEN, Plan
from shardstep.engine.drafting.model_drafter import ModelDrafter
from shardstep.engine.sampling.grammars import Grammars


class GroupDrafter:
    """Rank 0's drafts count: only it has the grammars."""

    def __init__(self, collectives: Collectives, grammars: Grammars | None, model: ModelDrafter | None) -> None:
        self._collectives, self._grammars, self._model = collectives, grammars, model

    def draft(self, plan: Plan) -> None:
        places = [place for place, each in enumerate(plan.segments) if each.draft_room > len(each.drafts)]
        segments = [plan.segments[place] for place in places]
        from_model = self._model.draft(plan, segments) if self._model else {}
        if not segments:
            return
        packed = array("i")
        for segment in segments:
            drafts = list(from_model.get(segment.sequence_id) or segment.drafts)
            if self._grammars and segment.rule.grammar:
                drafts = self._grammars.improve_drafts(segment, drafts)
            packed.extend(drafts + [NO_TOKEN] * (segment.draft_room - len(drafts)))
        agreed = iter(array("i", self._collectives.broadcast(packed.tobytes(), packed.itemsize * len(packed))))
        for place, segment in zip(places, segments, strict=True):
            drafts = [draft for _ in range(segment.draft_room) if (draft := next(agreed)) != NO_TOKEN]
            plan.segments[place] = segment._replace(drafts=drafts)

    def observe(self, plan: Plan) -> None:
        if self._model:
            self._model.observe(plan)
