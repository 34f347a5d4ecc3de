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
}
_NEUTRAL = {"load_format": ("auto", "safetensors"), "flush_cache": (True,)}


def admin_routes(gateway: Gateway) -> list[Route]:
    return [Route(path, partial(_change, gateway, kind), methods=["POST"]) for path, kind in _PATHS.items()]


async def _change(gateway: Gateway, kind: ChangeKind, request: Request) -> Response:
    """It takes no place in the queue, which a paused pool may have filled."""
    caller = gateway.authenticate(f"POST {request.scope['path']}", request.headers, request.state.access, True)
    with gateway.holding(request.state.carrying_call(caller.owner)), naming_fields({"source": "model_path"}):
        body = _parse(await read_body(request, lambda _: None))
        if (mode := request.query_params.get("mode", "wait")) not in ("wait", "abort"):
            raise InvalidRequest(f"mode must be wait or abort, not {brief(mode)}.", "mode")
        if not isinstance(aborts := body.get("abort_all_requests", False), bool):
            raise malformed("abort_all_requests", "true or false", aborts)
        is_update = kind == "update_weights"
        refuse_the_rest(body, {"abort_all_requests", *(["model_path"] if is_update else [])}, _NEUTRAL)
        if is_update and not isinstance(body.get("model_path"), str):
            raise malformed("model_path", "the path of a folder", body.get("model_path"))
        version = await gateway.change(Change(kind, mode == "wait" and not aborts, body.get("model_path", ())))
    return json_response({"success": True, "weights_version": version})


def _parse(data: bytearray) -> Json:
    try:
        return read_object(json.loads(data or "{}"))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not JSON: {describe(error)}.") from None
