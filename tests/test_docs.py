"""The reference pages: their examples run, their links lead somewhere, and they leave nothing public out.

The examples meet the tests' own pool and server, wherever they would start or reach one.
"""

import re
import runpy
import shlex
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest

import shardstep
from shardstep.cluster.api.options import OPTIONS, resolve_options
from shardstep.cluster.cli import main as cli
from shardstep.cluster.cli import serving as serve_command
from shardstep.engine.core.sampling import SAMPLING_FIELDS
from support.pools import program, serving
from support.surface import metric_names

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


@pytest.mark.parametrize("page", ["commands", "options", "python", "grpc", "http", "operating"])
def test_the_examples_run(page, pool, service, tiny, tmp_path, monkeypatch):
    def open_pool(model, **options):
        resolve_options({"model": model, **options})
        return nullcontext(pool)

    def serve_briefly(options, listen_config, drain_timeout):
        with serving(pool, tls=listen_config.tls, keys=listen_config.keys):
            pass

    monkeypatch.setattr(shardstep, "Pool", open_pool, raising=False)
    monkeypatch.setattr(cli, "_open_pool", lambda _: nullcontext(pool._driver))
    monkeypatch.setattr(serve_command, "serve_pool", serve_briefly)
    monkeypatch.setenv("SHARDSTEP_MODEL", tiny("llama"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    text = PAGES[page].read_text().replace("127.0.0.1:50051", service.address)
    examples = re.findall(r"```(\w+)\n(.*?)```", text.replace("http://127.0.0.1:8000", service.http_url), re.DOTALL)
    assert examples
    names = {}
    for language, code in examples:
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            name, *arguments = shlex.split(line)
            if name == "shardstep":
                assert cli.run(arguments) == 0, line
            else:
                program(name)
                subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True)


def test_the_tables_of_options_and_sampling_fields_are_the_declared_ones():
    script = runpy.run_path(str(ROOT / "infra/doc_tables.py"))
    for name, table in script["TABLES"].items():
        page = (ROOT / "docs" / name).read_text()
        assert page == script["with_table"](page, *table), "Run python infra/doc_tables.py."


def test_every_other_flag_and_every_metric_is_in_its_page(service):
    flags = [
        parameter.opts[0]
        for command in cli.commands.commands.values()
        for parameter in command.params
        if parameter.opts[0].startswith("--") and parameter.name not in (*OPTIONS, *SAMPLING_FIELDS)
    ]
    wanted = {"commands": flags, "operating": metric_names(service)}
    missing = [
        (page, name)
        for page, names in wanted.items()
        for name in names
        if not re.search(rf"`{name.removeprefix('shardstep_')}[` ]", PAGES[page].read_text())
    ]
    assert not missing


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or PAGES[page].name)
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target
