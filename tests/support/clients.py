"""Clients that others wrote, pointed at the tests' servers."""

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families


def openai_client(service, key="none", verify=True):
    transport = httpx2.Client(verify=verify, trust_env=False)
    return openai.OpenAI(base_url=f"{service.http_url}/v1", api_key=key, max_retries=0, http_client=transport)


def scrape(service):
    """From a sample's name, with its labels' values if it has any, to its value."""
    text = httpx2.get(f"{service.http_url}/metrics", trust_env=False).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {" ".join([each.name.removeprefix("shardstep_"), *each.labels.values()]): each.value for each in samples}
