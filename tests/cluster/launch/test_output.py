from shardstep.cluster.launch.output import OutputFile, read_last_lines


def test_the_last_lines_are_few_short_and_printable(tmp_path):
    (out := tmp_path / "out").write_bytes(b"the launcher's\n" + "né\u2028\u202e".encode() + b"\xff\n\n" + b"x" * 999)
    frames = "    @     0x7f1   (unknown)  (unknown)\n" * 100
    (err := tmp_path / "err").write_text("".join(f"{line}\n" for line in range(100_000)) + frames)
    lines = read_last_lines([OutputFile(str(out), 15), OutputFile(str(tmp_path / "gone"), 0), OutputFile(str(err), 0)])
    assert lines == [r"né\u2028\u202e\xff", "x" * 300, *map(str, range(99_960, 100_000))]
