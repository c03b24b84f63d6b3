import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.errors import UserError
from k3train.fitting.table import _number, read_runs

CLEAN = [(1_250_000, 30_000_000, 2.345), (500_000, 1_500_000_000, 1.9)]
SAVED = {
    "clean": "params,tokens,loss\n1250000,30000000,2.345\n500000,1500000000,1.9",
    "untidy": "\ufeffMy runs,,\r\n,,\r\n Loss ,PARAMS,Tokens\r\n2.345,1.25E+06,3e7\r\n\r\n1.9,5e5,1.5e9\r\n",
    "grouped": 'params,tokens,loss,\n"1,250,000","30,000,000",2.345,\n"500,000","1,500,000,000",1.900,\nFrom May,,,\n',
    "German": "sep=;\nparams;tokens;loss\n1.250.000;30.000.000;2,345\n500.000;1,5E+09;1,900\n",
    "French": "params\ttokens\tloss\n1\u202f250\u202f000\t30 000 000\t2,345\n500 000\t1,5e9\t1,9\n",
    "typed": "name, params, tokens, loss\na, 1.25M, 30M, 2.345\nb, 500k, 1.5B, 1.9\nTotal, 1.75M, 1.53B, 4.245\n",
    "joined": "params,tokens,loss\r1250000,30000000,2.345\rparams,tokens,loss\r500000,1500000000,1.9\r",
}


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "runs.csv").write_bytes(text.encode(encoding))
    return read_runs(tmp_path / "runs.csv")


@pytest.mark.parametrize("form", SAVED)
def test_a_spreadsheets_file_reads_like_a_clean_one(tmp_path, form):
    runs = read(tmp_path, SAVED[form])
    assert [(run.params, run.tokens, run.loss) for run in runs] == CLEAN
    assert [run.flops for run in runs] == [6 * params * tokens for params, tokens, _ in CLEAN]


@given(st.floats(0, 1e15), st.sampled_from([",.", ".,", " ,", "'."]), st.sampled_from([",.0f", ",.3f", ".6E"]))
def test_a_number_reads_back_in_any_locale(value, marks, form):
    text = format(value, form)
    assert _number(text.translate(str.maketrans(",.", marks)), marks[1]) == abs(float(text.replace(",", "")))


def test_no_run_is_taken_for_a_summary_or_for_another_by_its_name(tmp_path):
    rows = "".join(f"{variant},{name},1e6,1e7,2\n" for name, variant in enumerate(["mean", "mean", "max", "Total"], 1))
    runs = read(tmp_path, f"variant,name,params,tokens,loss\n{rows}")
    assert [run.variant for run in runs] == ["mean", "mean", "max"]
    assert [run.name for run in runs if run.among(["2"])] == ["2"]


def test_runs_without_a_loss_are_kept_with_the_reason(tmp_path):
    losses = ["", "nan", "inf", "#DIV/0!"]
    text = "params,tokens,loss,status\n" + "".join(f"1e6,1e7,{loss},\n" for loss in losses) + "1e6,1e7,2,Failed\n"
    runs = read(tmp_path, "Gr\u00f6\u00dfen\n" + text, "cp1252")
    assert all(math.isnan(run.loss) and run.left_out.startswith("diverged") for run in runs[:4])
    assert (runs[4].name, runs[4].left_out) == ("line 7", "Failed")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("size,tokens,loss\n1e6,1e7,2", "no header"),
        ("params,tokens,loss\n", "0 runs"),
        ("params,tokens,loss,Loss\n1e6,1e7,2,3", "more than one column named loss"),
        ("params,tokens,loss\n1e6,1e7,2,5", "line 2 has more cells"),
        ("params,tokens,loss\n1e6,1e7,2\n,1e7,2", "line 3: params is ''"),
        ("params,tokens,loss\n1e6,20,2", "line 2: tokens is '20'"),
        ("params,tokens,loss\n1e6,1e7,-2", "line 2: loss is '-2'"),
        ("params,tokens,loss\n" + "1e6,1e7,2\n" * 5001, "5001 runs"),
    ],
    ids=range(9),
)
def test_a_bad_table_is_refused_with_the_place(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)
