from unittest.mock import Mock

import pytest

from shardstep import InvalidRequest, Overloaded, Unavailable
from shardstep.cluster.api.submitting import submit_all


def error_codes(*refusals):
    """Each request is refused with its errors in turn."""
    requests = enumerate(Mock(side_effect=errors) for errors in refusals)
    return [(key, result.error.code) for key, result in filter(None, submit_all(requests, 4))]


def test_a_full_queue_is_tried_again_and_a_refusal_spoils_no_other_request():
    codes = error_codes([Overloaded("full"), InvalidRequest("bad")], [Unavailable("closed")])
    assert codes == [(0, InvalidRequest.code), (1, Unavailable.code)]


def test_a_pool_that_is_unavailable_from_the_start_raises():
    with pytest.raises(Unavailable):
        error_codes([Unavailable("closed")], [InvalidRequest("bad")])
