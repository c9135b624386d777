"""`metrics.jsonl` after a crash or an editor has changed it."""

import json

import pytest

from mjx_catpol import UserError
from mjx_catpol.storage import metrics_file
from tests.helpers.runs import read_files

RECORDS = [{"step": 100 * index, "seconds": index + 0.25} for index in range(1, 5)]
TEXT = "".join(json.dumps(record) + "\n" for record in RECORDS)
RESAVED_TEXTS = {
    "unchanged": TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "bom": "\ufeff" + TEXT,
    "no_final_newline": TEXT.rstrip(),
    "blank_lines": TEXT.replace("\n", "\n\n"),
    "compact": TEXT.replace(" ", ""),
}


@pytest.mark.parametrize("retained_count", [2, 4])
@pytest.mark.parametrize("edit", RESAVED_TEXTS)
def test_resaved_file_resumes_like_original(edit, retained_count, tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(RESAVED_TEXTS[edit].encode())
    assert metrics_file.read_records(tmp_path) == RECORDS
    metrics_file.truncate_records(tmp_path, 100 * retained_count, seconds=retained_count + 0.249)
    metrics_file.append_record(tmp_path, new_record := {"step": 900, "seconds": 9})
    assert metrics_file.read_records(tmp_path) == [*RECORDS[:retained_count], new_record]
    dropped_path = tmp_path / "metrics.dropped.jsonl"
    dropped_lines = dropped_path.read_text().splitlines() if dropped_path.exists() else []
    assert list(map(json.loads, dropped_lines)) == RECORDS[retained_count:]


@pytest.mark.parametrize("ending", ["", "\n", "\0\0\0"])
def test_truncate_records_moves_partial_line(ending, tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text(TEXT[:-10] + ending)
    metrics_file.truncate_records(tmp_path, 400, seconds=5)
    metrics_file.append_record(tmp_path, RECORDS[-1])
    assert (tmp_path / "metrics.jsonl").read_text() == TEXT
    assert (tmp_path / "metrics.dropped.jsonl").read_text().startswith('{"step": 400')
    assert "no lines from step 301 to 400" in capsys.readouterr().err


def test_truncate_records_orders_lines_of_one_step_by_seconds(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(TEXT + '{"step": 400, "seconds": 6}\n')
    metrics_file.truncate_records(tmp_path, 400, seconds=5)
    assert metrics_file.read_records(tmp_path) == RECORDS


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [(TEXT.replace("200", "").encode(), "line 2 of"), (TEXT.encode("utf-16"), "as UTF-8")],
)
def test_corrupt_file_is_rejected_and_not_modified(contents, expected_message, tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(contents)
    expected_files = read_files(tmp_path)
    with pytest.raises(UserError, match=expected_message):
        metrics_file.truncate_records(tmp_path, 100, seconds=2)
    assert read_files(tmp_path) == expected_files
