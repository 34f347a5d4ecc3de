"""The commands, and how their errors become exit codes."""

import io
import json
import logging
import math
import os
import signal
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from shardstep.cluster.api.errors import InvalidOption, ShardstepError
from shardstep.cluster.api.options import Options
from shardstep.cluster.batch.spec import JobSpec
from shardstep.cluster.cli.flags import (
    FILE,
    client_flags,
    input_flags,
    log_flags,
    model_argument,
    pool_flags,
    read_client_options,
    read_input_flags,
    read_options,
    read_rates,
    read_sampling,
    refuse_pool_flags,
    sampling_flags,
)
from shardstep.cluster.cli.logs import start_logs, start_server_logs
from shardstep.cluster.cli.vllm_flags import advice_for

if TYPE_CHECKING:
    from shardstep.cluster.api.frontend import Frontend
    from shardstep.cluster.driver import Driver

logger = logging.getLogger(__name__)

FAILED, WRONG_USAGE, FAILED_ROWS = 1, 2, 3


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="shardstep")
def commands() -> None:
    """A tensor-parallel LLM serving pool.

    \b
    shardstep generate "What is the capital of France?" --chat --tp 2
    shardstep serve openai-community/gpt2 --http-port 8000
    shardstep batch prompts.jsonl results.jsonl --max-tokens 64
    """


@commands.command()
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Send the prompt as a user's message, through the chat template.")
@click.option("--server", metavar="HOST:PORT", help="Ask a running server instead of starting a pool.")
@sampling_flags
@pool_flags
@client_flags
@log_flags
def generate(prompt: str, chat: bool, server: str | None, **flags: Any) -> None:
    """Stream one answer to the terminal.

    A PROMPT of - is read from standard input. With logprobs or timestamps, the result is printed as JSON instead.

    \b
    shardstep generate "What is the capital of France?" --chat --temperature 0
    shardstep generate "The year is" --regex " [0-9]{4}" --server 127.0.0.1:50051
    """
    sampling = read_sampling(flags)
    prompt = sys.stdin.read() if prompt == "-" else prompt
    if not prompt:
        raise InvalidOption("The prompt is empty.")
    is_plain = sampling.logprobs is None and sampling.prompt_logprobs is None and not sampling.timestamps
    with _open(server, flags) as frontend:
        handle = frontend.submit([{"role": "user", "content": prompt}] if chat else prompt, sampling)
        for chunk in handle:
            if is_plain and chunk.index == 0:
                print(chunk.text, end="", flush=True)
        result = handle.result()
    others = "".join(f"\n\n--- choice {choice.index} ---\n{choice.text}" for choice in result.choices[1:])
    print(others if is_plain else json.dumps(asdict(result), ensure_ascii=False))
    if result.error:
        raise ShardstepError(result.error.message)
    if any(choice.finish_reason == "cancelled" for choice in result.choices):
        raise ShardstepError("The answer is incomplete: the server cancelled it.")


@commands.command()
@model_argument
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=50051, show_default=True, help="0 takes a free one.")
@click.option("--http-port", type=click.IntRange(0, 65535), help="Serve the HTTP APIs, /health and /metrics there too.")
@click.option(
    "--cors-origin",
    "cors_origins",
    metavar="ORIGIN",
    multiple=True,
    help="Let web pages from this origin, such as https://example.com, call the HTTP port. * is any. May be repeated.",
)
@click.option("--access-log/--no-access-log", default=True, help="Log a line for each call. Default: on.")
@click.option("--tls-cert", type=FILE, help="The server's certificate chain, in PEM.")
@click.option("--tls-key", type=FILE, help="Its key.")
@click.option("--tls-client-ca", type=FILE, help="Let in only clients with a certificate from this authority.")
@click.option("--api-keys-file", type=FILE, help="A key a line. SHARDSTEP_API_KEYS may hold more, with commas.")
@click.option(
    "--admin-keys-file", type=FILE, help="Keys that may update the weights, pause the pool and put it to sleep."
)
@click.option(
    "--drain-timeout", type=click.FloatRange(0), default=30, show_default=True, help="Seconds to finish after SIGTERM."
)
@pool_flags
@log_flags
def serve(host: str, port: int, http_port: int | None, drain_timeout: float, **flags: Any) -> None:
    """Serve a model over gRPC, and over HTTP with OpenAI's and Anthropic's APIs.

    SIGTERM lets running requests finish; Ctrl-C or a second signal ends them at once. Traces are sent if
    OTEL_EXPORTER_OTLP_ENDPOINT is set.

    \b
    shardstep serve --tp 2 --http-port 8000
    shardstep serve --host 0.0.0.0 --tls-cert cert.pem --tls-key key.pem --api-keys-file keys.txt
    """
    if math.isnan(drain_timeout):
        raise InvalidOption("--drain-timeout must be a number.")
    from shardstep.cluster.cli.serving import serve_pool
    from shardstep.cluster.serve.common.keys import Keys
    from shardstep.cluster.serve.common.listen_config import ListenConfig
    from shardstep.cluster.transport.tls import Tls

    tls = Tls.checked(flags["tls_cert"], flags["tls_key"], flags["tls_client_ca"])
    keys = Keys.load(flags["api_keys_file"], flags["admin_keys_file"])
    listen_config = ListenConfig(host, port, http_port, tls, keys, flags["cors_origins"])
    start_server_logs(flags["access_log"])
    serve_pool(read_options(flags), listen_config, drain_timeout)


@commands.command()
@click.argument("source", metavar="INPUT")
@click.argument("target", metavar="OUTPUT")
@input_flags
@click.option("--overwrite", is_flag=True, help="Start again, and replace OUTPUT if it exists.")
@sampling_flags
@pool_flags
@log_flags
def batch(source: str, target: str, overwrite: bool, **flags: Any) -> int:
    """Generate for each row of a file. The same command again resumes.

    INPUT is JSON Lines, a JSON array, CSV, TSV, Parquet, Arrow, Excel or text, compressed or not; or a folder or a glob
    of those. OUTPUT is JSON Lines or .parquet. Either may be a URL. A row has prompt, messages or token_ids, and may
    have an id and any sampling field; or it is a line of OpenAI's batch format. Each row's own seed is derived from
    --seed. Exit code 3 means that some rows failed; each has its error in OUTPUT.

    \b
    shardstep batch prompts.jsonl results.jsonl --max-tokens 64
    shardstep batch 's3://data/part-*.csv' s3://data/out.parquet --prompt-field question --chat --replicas 2
    shardstep batch gsm8k.jsonl answers.parquet --template 'Solve this: {question}' --system 'Be brief.'
    """
    from shardstep.cluster.batch.job import run_job

    sampling, options = read_sampling(flags), read_options(flags)
    spec = JobSpec(source, target, options, sampling, read_input_flags(flags), overwrite)
    totals = run_job(spec, lambda: _open_pool(options))
    logger.info("%s", totals.summarise(target))
    return FAILED_ROWS if totals.failed else 0


@commands.command()
@model_argument
@click.option(
    "--memory-gib",
    type=click.FloatRange(0, 1e9, min_open=True),
    help="Of each GPU, or of the host. Default: this machine's.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@pool_flags
@log_flags
def plan(memory_gib: float | None, as_json: bool, **flags: Any) -> int:
    """Show each rank's heads, weights and cache, and whether the model fits. No weights are fetched.

    The exit code is 1 if it does not fit.

    \b
    shardstep plan --tp 3
    shardstep plan Qwen/Qwen3-32B --device cuda --memory-gib 80 --tp 2
    """
    if memory_gib is not None and math.isnan(memory_gib):
        raise InvalidOption("--memory-gib must be a number.")
    options = read_options(flags)
    from shardstep.cluster.cli.tables import report, show_plan
    from shardstep.cluster.plan import make_plan

    made = make_plan(options, None if memory_gib is None else math.ceil(memory_gib * 2**30))
    report(made, show_plan, as_json)
    return 0 if made.fits else FAILED


@commands.command()
@click.option("--server", metavar="HOST:PORT", default="127.0.0.1:50051", show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--watch", is_flag=True, help="Show it anew every second, until Ctrl-C.")
@client_flags
@log_flags
def status(server: str, as_json: bool, watch: bool, **flags: Any) -> None:
    """Show a server's replicas, ranks, queue and cache.

    \b
    shardstep status --watch
    shardstep status --server 127.0.0.1:50052 --json
    """
    from shardstep.cluster.cli.status import watch_status
    from shardstep.cluster.cli.tables import report, show_status
    from shardstep.cluster.client import Client

    with Client(server, **read_client_options(flags)) as client:
        watch_status(client, as_json) if watch else report(client.status(), show_status, as_json)


@commands.command()
@model_argument
@click.option("--server", metavar="HOST:PORT", help="Drive a running server instead of starting a pool.")
@click.option(
    "--rate",
    "rates",
    metavar="RATE[,RATE...]",
    multiple=True,
    callback=lambda _, __, values: read_rates(values),
    help="Requests a second; inf is all at once. Default: all at once, and 25, 50 and 75% of what that reaches.",
)
@click.option("--requests", type=click.IntRange(1, 10**6), default=32, show_default=True, help="At each rate.")
@click.option("--prompt-tokens", type=click.IntRange(1, 1 << 21), default=96, show_default=True, help="Random ones.")
@click.option("--max-tokens", type=click.IntRange(1), default=64, show_default=True, help="Each request gets them all.")
@click.option("--seed", default=0, show_default=True, help="Of the arrival times.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@pool_flags
@client_flags
@log_flags
def bench(server: str | None, rates: list[float], as_json: bool, **flags: Any) -> None:
    """Measure latency against throughput, with Poisson arrivals.

    \b
    shardstep bench --tp 2
    shardstep bench --server 127.0.0.1:50051 --rate 2,4,8 --requests 200
    """
    from shardstep.cluster.cli.bench import Workload, run_bench
    from shardstep.cluster.cli.tables import report, show_bench

    workload = Workload(flags["requests"], flags["prompt_tokens"], flags["max_tokens"], flags["seed"])
    with _open(server, flags) as frontend:
        runs = run_bench(frontend, workload, rates)
    report(runs, show_bench, as_json)


def _open(server: str | None, flags: dict[str, Any]) -> "Frontend":
    if server is not None:
        from shardstep.cluster.client import Client

        refuse_pool_flags(flags)
        return Client(server, **read_client_options(flags))
    if read_client_options(flags):
        raise InvalidOption("The TLS flags are for reaching a server, so they need --server.")
    return _open_pool(read_options(flags))


def _open_pool(options: Options) -> "Driver":
    from shardstep.cluster.launch.ray.runtime import Runtime

    # An embedded Ray starts while the driver's modules are imported.
    runtime = Runtime.acquire(options.ray_address)
    try:
        from shardstep.cluster.driver import Driver

        return Driver(options)
    finally:
        runtime.release()


def run(arguments: list[str]) -> int:
    """Returns the exit code."""
    try:
        return int(commands.main(arguments, "shardstep", standalone_mode=False) or 0)
    except click.ClickException as error:
        advice = isinstance(error, click.NoSuchOption) and advice_for(error.option_name)
        (click.UsageError(advice) if advice else error).show()
        return error.exit_code
    except (ShardstepError, OSError) as error:
        logger.error("error: %s", error)
        return WRONG_USAGE if isinstance(error, InvalidOption) else FAILED
    except click.Abort:
        logger.error("Interrupted.")
        return 128 + signal.SIGINT


def main() -> None:
    start_logs()
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind and clean up, as on Ctrl-C.
    sys.exit(run(sys.argv[1:]))
