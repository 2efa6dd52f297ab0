from dataclasses import replace

import pytest

from pixelvl.cli.main import main
from pixelvl.models.batches import Batch
from pixelvl.selftest.checks import CheckSuite
from pixelvl.selftest.report import run_checks

pytestmark = pytest.mark.slow


def test_stock_model_checks_pass_and_benchmarks_run(capsys):
    assert main(["selftest", "--only", "qwen", "--benchmark"]) == 0
    report = capsys.readouterr().out
    assert "0 of 10 checks failed" in report and "Packed, with pixel supervision" in report and "Error" not in report


def test_wrong_update_is_reported(monkeypatch):
    pack = Batch.pack

    def pack_with_shifted_labels(batch, **options):
        packed = pack(batch, **options)
        return replace(packed, labels=packed.labels.roll(1))

    monkeypatch.setattr(Batch, "pack", pack_with_shifted_labels)
    report, failure_count = run_checks("UVU: packed step, SDPA")
    assert failure_count == 1 and "FAILED\n" in report


def test_exception_in_check_is_reported(monkeypatch):
    monkeypatch.setattr(CheckSuite, "_compute_search_error", lambda _: 1 / 0)
    report, failure_count = run_checks("search")
    assert failure_count == 1 and "FAILED: ZeroDivisionError" in report
