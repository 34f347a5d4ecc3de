"""Logits processors as a user would write them."""

import gc
import time


def force(token_ids, after):
    """Makes the output be `token_ids`, for a prompt of `after` tokens."""

    def process(input_ids, scores):
        scores[0, token_ids[input_ids.shape[1] - after]] += 1000
        return scores

    return process


def slow(seconds):
    return lambda input_ids, scores: time.sleep(seconds) or scores


def fail(message):
    def process(input_ids, scores):
        raise ValueError(message)

    return process


def report_collections():
    """Fails, so that the error can say how often the rank has collected each generation of its garbage."""
    return lambda *arguments: fail(" ".join(str(each["collections"]) for each in gc.get_stats()))(*arguments)
