import threading

from shardstep import Sampling
from shardstep.cluster.api.checks import check_request
from shardstep.cluster.dispatcher import Dispatcher
from shardstep.cluster.requests.quota import Quota
from shardstep.engine.core.messages import Admit, Load, Output, Report, Sample
from shardstep.engine.core.rule import SamplingRule
from support.driver_simulator import fake_tokenizer


def test_a_slow_detokeniser_holds_up_neither_a_submission_nor_a_status():
    reached, release, commands = threading.Event(), threading.Event(), []

    def decode(token_ids):
        reached.set()
        assert release.wait(60)
        return "a" * len(token_ids)

    def submit():
        return dispatcher.open(
            check_request([1], Sampling(), None, 0, None, None), Admit(0, [1], 1, 2, SamplingRule()), 0
        )

    dispatcher = Dispatcher([commands.append], fake_tokenizer(decode), Quota(9))
    dispatcher.note_serving(0, 0, None)
    first, report = submit(), Report([], [], [Output(0, Sample(1), "length")], Load())
    threading.Thread(target=dispatcher.note_report, args=(0, report)).start()
    assert reached.wait(60)
    submit()
    assert len(commands) == 2 and dispatcher.count_load() == (Load(), 1) and not first.done()
    release.set()
    assert first.result(60).choices[0].text == "a"
