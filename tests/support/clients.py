"""Clients that others wrote, pointed at the tests' servers."""

import json
import socket

import anthropic
import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families


def openai_client(service, key="none", verify=True):
    transport = httpx2.Client(verify=verify, trust_env=False)
    return openai.OpenAI(base_url=f"{service.http_url}/v1", api_key=key, max_retries=0, http_client=transport)


def anthropic_client(service, key="none"):
    transport = httpx2.Client(trust_env=False)
    return anthropic.Anthropic(base_url=service.http_url, api_key=key, max_retries=0, http_client=transport)


def start_upload(service, key, length, beginning):
    """A socket on which a call has sent only the beginning of its body."""
    raw = socket.create_connection(("127.0.0.1", int(service.http_url.rpartition(":")[2])), timeout=30)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\ncontent-length: {length}"
    raw.sendall(f"{head}\r\n\r\n".encode() + beginning)
    return raw


def scrape(service):
    """From a sample's name, with its labels' values if it has any, to its value."""
    text = httpx2.get(f"{service.http_url}/metrics", trust_env=False).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {" ".join([each.name.removeprefix("shardstep_"), *each.labels.values()]): each.value for each in samples}


def read_events(reply):
    """The data of each server-sent event. One that has a type must be named by it."""
    events = []
    for block in reply.text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        name, _, data = block.partition("data: ")
        events.append(event := json.loads(data))
        assert name == (f"event: {event['type']}\n" if "type" in event else "")
    return events
