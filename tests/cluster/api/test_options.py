import pytest

from shardstep import Pool, ShardstepError
from shardstep.cluster.api.options import resolve_options


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "sign"), [("pool.toml", " ="), ("pool.yaml", ":")])
def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch, name, sign, encoding):
    (tmp_path / name).write_text(f"tp{sign} 2\r\nmax-context{sign} 20\r\npage_size{sign} 4\r\n", encoding=encoding)
    for variable, value in {
        "TP": "3",
        "MAX_CONTEXT": "30",
        "PREFIX_CACHE": "false",
        "LOGITS_PROCESSORS": "a:b, c:d",
    }.items():
        monkeypatch.setenv(f"SHARDSTEP_{variable}", value)
    options = resolve_options({"tp": 4, "max_context": None}, tmp_path / name)
    assert (options.tp, options.max_context, options.page_size, options.prefix_cache) == (4, 30, 4, False)
    assert options.logits_processors == ("a:b", "c:d")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_contxt": 5}, "no option max_contxt. Did you mean max_context?"),
        ({"tp": 0}, "tp=0"),
        ({"dtype": "int4"}, "dtype='int4'.*bfloat16"),
        ({"memory_fraction": float("nan")}, "memory_fraction"),
        ({"model": None}, "No model is given"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, cause):
    with pytest.raises(ShardstepError, match=cause):
        Pool(**{"model": "any", **options})


def test_a_wrong_value_is_traced_to_its_source(tmp_path, monkeypatch):
    (tmp_path / "pool.toml").write_text("page_size = -1")
    with pytest.raises(ShardstepError, match=r"page_size=-1 in .*pool.toml"):
        resolve_options({}, tmp_path / "pool.toml")
    monkeypatch.setenv("SHARDSTEP_TP", "two")
    with pytest.raises(ShardstepError, match="from SHARDSTEP_TP"):
        resolve_options({})


def test_yaml_values_are_read_as_their_options_need(tmp_path):
    (tmp_path / "pool.yml").write_text("revision: 1.10\nmodel: 0123\nexact: yes\ntp: ~\nlogits_processors: [a:b]")
    options = resolve_options({}, tmp_path / "pool.yml")
    found = (options.revision, options.model, options.exact, options.tp, options.logits_processors)
    assert found == ("1.10", "0123", True, 1, ("a:b",))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tp: yes", "tp='yes'"),
        ("tp: 1\ntp: 2", "tp twice"),
        ("drain-timeout: 3", "flag of serve"),
        ("- tp", "must map"),
    ],
)
def test_a_config_file_that_could_be_misread_is_refused(tmp_path, text, cause):
    (tmp_path / "pool.yml").write_text(text)
    with pytest.raises(ShardstepError, match=cause):
        resolve_options({}, tmp_path / "pool.yml")
