import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, least_squares, minimize_scalar
from scipy.stats import ttest_ind, ttest_rel

from k3train.errors import UserError
from k3train.fitting import isoflop
from k3train.fitting.config import FitConfig
from k3train.fitting.law import DELTA, Law, Solver
from k3train.fitting.study import analyse
from k3train.report.cautions import cautions
from tests.scaling.planted import LAW, NOISES, coverage, isoflop_grid, rows_of, study_of
from tests.support import ROOT

GRID = isoflop_grid(4, 3)


def noise(count=12, seed=0):
    return 0.003 * np.random.default_rng(seed).normal(size=count)


def left_out(study):
    return {run.line - 2: run.left_out for run in study.runs if run.left_out}


@given(st.floats(0, 2), st.floats(0.1, 0.9), st.floats(0.1, 0.9))
def test_a_planted_law_is_recovered(floor, alpha, beta):
    law = Law(floor, 0.5 * 1e6**alpha, 0.5 * 3e7**beta, alpha, beta)
    assert Solver(*GRID).fit(law.loss(*GRID)) == pytest.approx(law, rel=1e-4, abs=1e-5)


def test_the_fit_is_scipys_under_a_huber_loss():
    grid = isoflop_grid(6, 5)
    loss = LAW.loss(*grid) * np.exp(3 * noise(30))
    found = least_squares(
        lambda law: np.log(Law(*law).loss(*grid) / loss), LAW, loss="huber", f_scale=DELTA, x_scale="jac", ftol=1e-14
    )
    assert Solver(*grid).fit(loss) == pytest.approx(found.x, rel=1e-4)


@pytest.mark.parametrize(("shape", "tables"), [((4, 3), 60), ((8, 5), 25)])
def test_intervals_hold_planted_laws(tmp_path, shape, tables):
    shares = coverage(tmp_path, isoflop_grid(*shape), NOISES["normal, 0.3%"], tables, draws=200)
    assert shares.pop("fitted") == 1
    assert min(shares.values()) >= 0.88
    assert 0.92 <= np.mean(list(shares.values())) <= 0.985


def test_the_best_run_and_the_multiplier_follow_the_tables_own_flops(tmp_path):
    laws, costs = {"old": LAW, "new": Law(0.65, 20.0, 150.0, 0.31, 0.34)}, {"old": 30, "new": 36}
    rows = [row for name, law in laws.items() for row in rows_of(law, GRID, variant=name)]
    rows = [row | {"flops": costs[row["variant"]] * row["params"] ** 0.9 * row["tokens"]} for row in rows]
    study = study_of(tmp_path, rows, budgets=[1e17])

    def searched(name, flops):
        return minimize_scalar(lambda x: laws[name].loss(np.exp(x), flops / costs[name] / np.exp(0.9 * x)), (12, 14))

    best = study.fits["new"].best(1e17)
    assert (np.log(best.params.value), best.loss.value) == pytest.approx(
        (searched("new", 1e17).x, searched("new", 1e17).fun), rel=1e-4
    )
    assert 36 * best.params.value**0.9 * best.tokens.value == pytest.approx(1e17)
    needed = np.exp(brentq(lambda x: searched("new", np.exp(x)).fun - searched("old", 1e17).fun, 30, 45))
    first, *_, last = study.multipliers
    assert (last.baseline, last.flops, first.extrapolated, last.extrapolated) == ("old", 1e17, False, True)
    assert last.multiplier.value == pytest.approx(1e17 / needed, rel=1e-3)


@pytest.mark.parametrize("index", range(12))
def test_an_outlier_is_left_out_wherever_it_lies(tmp_path, index):
    rows = rows_of(LAW, GRID, noise() + 0.2 * (np.arange(12) == index))
    assert list(left_out(study_of(tmp_path, rows))) == [index]


def test_settings_keep_and_leave_out_runs(tmp_path):
    rows = rows_of(LAW, isoflop_grid(5, 4), noise(20))
    rows[7] |= {"loss": 1.1 * rows[7]["loss"], "name": "odd"}
    dropped = study_of(tmp_path, rows)
    for setting in ({"keep": ["odd"]}, {"keep": ["9"]}, {"outliers": "keep"}):
        study = study_of(tmp_path, rows, **setting)
        assert not left_out(study)
        assert "Outliers that were kept: odd" in " ".join(cautions(study.variants[0]))
        assert study.fits["all"].law == dropped.variants[0].with_outliers
    assert left_out(study_of(tmp_path, rows, leave_out=["2"])).keys() == {0, 7}
    with pytest.raises(UserError, match="no run even"):
        study_of(tmp_path, rows, leave_out=["even"])


def test_diverged_runs_are_named_and_change_nothing(tmp_path):
    rows = rows_of(LAW, GRID, noise())
    failures = [
        {"params": 1e7, "tokens": tokens, "loss": loss} for tokens, loss in ((2e7, "nan"), (4e7, 5.5), (8e7, 5.4))
    ]
    study = study_of(tmp_path, failures + rows[::-1])
    assert [why[:8] for why in left_out(study).values()] == ["diverged"] * 3
    assert study.fits["all"].constants() == study_of(tmp_path, rows).fits["all"].constants()


def test_repeated_seeds_do_not_narrow_the_laws_own_error(tmp_path):
    rows = rows_of(LAW, GRID, noise())
    once, thrice = (study_of(tmp_path, rows * times).fits["all"].constants()["alpha"] for times in (1, 3))
    assert thrice == pytest.approx(once, rel=1e-3)


def test_only_the_best_learning_rate_counts_and_an_edge_is_named(tmp_path):
    rows = rows_of(LAW, GRID, noise(), lr=0.004)
    worse = [
        rows[index] | {"lr": lr, "loss": 1.02 * rows[index]["loss"]}
        for index, lr in ((0, 0.002), (0, 0.008), (5, 0.002))
    ]
    study = study_of(tmp_path, rows + worse)
    assert left_out(study) == dict.fromkeys((12, 13, 14), "another lr did better")
    assert [text[:14] for text in cautions(study.variants[0]) if "best lr (0.004)" in text] == ["At 766K params"]


@pytest.mark.parametrize("batches", [(4096, 8192), ("2x2048", "4x2048")])
def test_a_beaten_batch_is_left_out_though_it_rounds_to_other_tokens(tmp_path, batches):
    rows = rows_of(LAW, GRID, noise(), batch=batches[0])
    worse = [row | {"batch": batches[1], "tokens": row["tokens"] + 4096, "loss": 1.02 * row["loss"]} for row in rows]
    assert left_out(study_of(tmp_path, rows + worse)) == dict.fromkeys(range(12, 24), "another batch did better")


@pytest.mark.parametrize("strength", [0, -0.02, 0.02])
def test_a_gain_from_size_that_changes_with_length_is_named(tmp_path, strength):
    params, tokens = grid = isoflop_grid(4, 4)
    bend = strength * np.log(params / 1.2e6) * np.log(tokens / 3e7)
    (variant,) = study_of(tmp_path, rows_of(LAW, grid, bend + noise(16) / 3), outliers="keep").variants
    assert ("does not describe these points" in " ".join(cautions(variant))) == bool(strength)
    if found := variant.misfit:
        corner = found.params, found.tokens
        truth = LAW.loss(*corner) * np.exp(strength * np.log(corner[0] / 1.2e6) * np.log(corner[1] / 3e7))
        assert variant.fit.law.loss(*corner) * (1 + found.shift) == pytest.approx(truth, rel=0.02)


def test_the_documented_study_gives_its_stored_forecast():
    study = analyse(FitConfig(str(ROOT / "docs/study"), "unused", baseline="k2"))
    (stored,) = json.loads((ROOT / "docs/study/forecast.json").read_text())["forecasts"]
    forecast = study.fits["k3"].forecast(stored["params"], stored["tokens"])
    assert forecast == pytest.approx([stored[name] for name in ("predicted", "low", "high")], rel=5e-3)
    assert all(found.extrapolated for found in study.multipliers)  # the baseline's best runs are longer than any tried


def test_ablations_are_compared_at_one_width_and_budget(tmp_path):
    losses = {"k3": [2.0, 2.02, 2.01], "plain": [2.05, 2.08, 2.11, 2.07]}
    rows = [
        {"variant": name, "width": 256, "budget": 3e15, "params": 4e6 + len(name), "tokens": 1e8 - len(name), "loss": x}
        for name, seeds in losses.items()
        for x in seeds
    ]
    (gap,) = study_of(tmp_path, [*rows, rows[-1] | {"width": 512, "params": 3e7}]).gaps
    expected = ttest_ind(losses["plain"], losses["k3"]).confidence_interval()
    assert (gap.gap - gap.margin, gap.gap + gap.margin) == pytest.approx(expected)
    assert (gap.variant, gap.baseline, gap.runs) == ("plain", "k3", 4)
    (gap,) = study_of(tmp_path, [row | {"seed": index % 3} for index, row in enumerate(rows[:6])]).gaps
    expected = ttest_rel(losses["plain"][:3], losses["k3"]).confidence_interval()
    assert (gap.gap - gap.margin, gap.gap + gap.margin) == pytest.approx(expected)


def test_the_largest_runs_are_forecast_without_them(tmp_path):
    rows = rows_of(LAW, GRID, 0.02 * (np.arange(12) >= 8))
    (variant,) = study_of(tmp_path, rows).variants
    assert [run.error for run in variant.held_out] == pytest.approx([np.expm1(-0.02)] * 4, abs=1e-5)
    assert "4 of 4 held-out runs fell outside" in " ".join(cautions(variant))


def test_isoflop_minima_and_edges(tmp_path):
    params, tokens = isoflop_grid(5, 4)
    minima = [2e5, 5e5, 1.25e6, 3.125e6]
    loss = np.repeat([2.0, 1.9, 1.8, 1.7], 5) + 0.01 * np.log(params / np.repeat(minima, 5)) ** 2
    rows = [{"params": p, "tokens": t, "loss": x} for p, t, x in zip(params, tokens, loss, strict=True)]
    (variant,) = study_of(tmp_path, rows, outliers="keep").variants
    assert [curve.minimum for curve in variant.curves] == pytest.approx([None, *minima[1:]])
    assert [curve.edge for curve in variant.curves] == ["smallest", "", "", ""]
    assert isoflop.size_exponent(variant.curves).value == pytest.approx(np.log(2.5) / np.log(30 ** (1 / 3)))
    assert "At 4e13 FLOPs the smallest size did best" in " ".join(cautions(variant))


SIZES = np.geomspace(1e6, 1e8, 12)


@pytest.mark.parametrize(
    ("law", "grid", "reason"),
    [
        (LAW, isoflop_grid(3, 2), "tokens, not 6"),
        (LAW, isoflop_grid(2, 6), "params must take at least three"),
        (LAW, (SIZES, np.full(12, 1e9)), "tokens must take at least three"),
        (LAW, (SIZES, 20 * SIZES), "tokens follow from params"),
        (LAW, isoflop_grid(12, 1), "tokens follow from params"),
        (LAW._replace(A=0), GRID, "does not fall with params"),
        (LAW._replace(B=-30), GRID, "does not fall with"),
    ],
)
def test_a_table_that_cannot_determine_the_law_is_refused(tmp_path, law, grid, reason):
    study = study_of(tmp_path, rows_of(law, grid, noise(len(grid[0]))))
    assert not study.fits
    assert reason in study.refusal
