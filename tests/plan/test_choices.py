"""What is chosen, what is refused, and what launch/plan.py prints."""

import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from k3train.config.load import load_recipe
from k3train.errors import UserError
from k3train.launch.plan import main
from k3train.plan import report
from k3train.plan.choose import Planner
from k3train.plan.machines import GIB, H100, host_memory, this_machine
from k3train.plan.settle import settled
from k3train.train import setup
from k3train.train.loop import pretrain
from tests.ranks import on_ranks
from tests.support import logged, tiny

CPU = this_machine(torch.device("cpu")).running(tiny())
LONG = "curriculum.stages=[{length:16,batch:256,tokens:512},{length:4096,batch:4096,tokens:4096}]"


def with_memory(size):
    return patch.object(setup, "this_machine", lambda _: replace(CPU, memory=size))


def needs(index, *settings):
    recipe = tiny(*settings)
    return Planner.of(recipe, 1, CPU.running(recipe)).plans()[index].memory.total


def test_less_memory_gets_a_smaller_micro_batch_and_then_leaner_policies():
    stages = "curriculum.stages=[{length:8192,batch:262144,tokens:262144},{length:65536,batch:65536,tokens:65536}]"
    recipe = load_recipe(["recipe=k3_1b", "run.activations=auto", stages])
    runs = [settled(recipe, 1, replace(H100, memory=size * GIB)) for size in (80, 60, 27)]
    plans = [Planner.of(replace(recipe, run=run), 1, H100).plans() for run in runs]
    assert [first.option.work.tokens for first, _ in plans[:2]] == [65_536, 32_768]
    assert [re.split("[:+]", last.option.work.activations)[0] for _, last in plans] == ["keep", "recompute", "segment"]


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/job/step\n", {"job/step/memory.max": "max", "job/memory.max": "4096"}),
        ("5:cpu:/docker/a\n4:memory:/docker/a\n0::/\n", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_a_job_has_only_the_memory_of_its_control_group(tmp_path, groups, limits):
    assert host_memory(tmp_path) > GIB
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == 4096


def test_what_is_set_stays():
    run = settled(tiny("run.micro_batch=[16,auto,64,auto]", "run.activations=[fp8,auto,auto,recompute]"), 1, CPU)
    assert (run.micro_batch, run.activations) == ([16, 32_768, 64, 32_768], ["fp8", "keep", "keep", "recompute"])


def test_the_choice_leaves_the_result_unchanged_and_resumes_exactly(corpus, tmp_path, capsys):
    settings = [f"data.path={corpus}", "precision=fp64", "model.layers=2", "eval.tokens=0"]
    settings += ["curriculum.stages=[{length:64,batch:256,tokens:512},{length:512,batch:512,tokens:512}]"]
    pretrain(tiny(*settings, f"run.dir={tmp_path}/ample"))
    with with_memory(0.9 * needs(1, *settings)):
        pretrain(tiny(*settings, f"run.dir={tmp_path}/tight"))
        assert "run.activations=recompute" in capsys.readouterr().out
        for stop in (1, 3):
            pretrain(tiny(*settings, f"run.dir={tmp_path}/resumed", f"run.stop_step={stop}"))
    ample, tight, resumed = (logged(tmp_path / name, "loss", "grad_norm") for name in ("ample", "tight", "resumed"))
    assert tight == resumed
    assert sum(tight, ()) == pytest.approx(sum(ample, ()), rel=1e-10)


def test_a_last_stage_that_cannot_fit_is_refused_before_the_first_step(corpus, tmp_path):
    settings = [f"data.path={corpus}", f"run.dir={tmp_path}/run", "model.layers=2", LONG]
    with with_memory(needs(1, *settings) / 10):
        with pytest.raises(UserError, match=r"Stage 2, with rows of 4,096 tokens, would run out.*run.stop_step=2"):
            pretrain(tiny(*settings))
        assert not (tmp_path / "run").exists()
        pretrain(tiny(*settings, "run.stop_step=2"))


@pytest.mark.parametrize("memory", [1000, 3e6], ids=["the weights", "a stage"])
def test_there_is_a_way_past_the_estimate(memory):
    with pytest.raises(UserError, match=r"run\.check_memory=false"):
        settled(tiny(LONG), 1, replace(CPU, memory=memory))
    assert settled(tiny(LONG, "run.check_memory=false"), 1, replace(CPU, memory=memory))


def test_the_rough_estimate_of_the_reference_ops_gets_the_benefit_of_the_doubt():
    settings = [LONG, "run.activations=keep"]
    assert settled(tiny(*settings), 1, replace(CPU, memory=needs(1, *settings) / 1.6))


def test_a_stage_that_is_over_need_not_fit(corpus, tmp_path):
    stages = "curriculum.stages=[{length:16,batch:2048,tokens:2048},{length:32,batch:32,tokens:32}]"
    settings = [f"data.path={corpus}", f"run.dir={tmp_path}", "model.layers=2", "eval.tokens=0", stages]
    settings += ["run.micro_batch=2048", "run.activations=keep"]
    with with_memory(needs(0, *settings) / 4), pytest.raises(UserError, match="Stage 1"):
        pretrain(tiny(*settings))
    pretrain(tiny(*settings, "run.stop_step=1"))
    with with_memory(needs(0, *settings) / 4):
        pretrain(tiny(*settings))
    assert len(logged(tmp_path)) == 2


def test_a_runs_config_chooses_afresh_on_another_machine(corpus, tmp_path, capsys):
    stages = "curriculum.stages=[{length:16,batch:16,tokens:16},{length:512,batch:512,tokens:512}]"
    settings = [f"data.path={corpus}", f"run.dir={tmp_path}", "model.layers=2", "eval.tokens=0", stages]
    pretrain(tiny(*settings, "run.stop_step=1"))
    assert "recompute" not in capsys.readouterr().out
    with with_memory(needs(1, *settings)):
        pretrain(load_recipe([f"recipe={tmp_path}/config.yaml", "run.stop_step=2"]))
    assert "run.activations=recompute" in capsys.readouterr().out


@pytest.mark.parametrize(("share", "most"), [(1e4, 32_768), (4, 512), (1.2, 256)])
def test_held_out_text_goes_in_micro_batches_that_fit_though_a_step_is_smaller(share, most):
    settings = ["curriculum.stages=[{length:16,batch:256,tokens:256}]"]
    run = settled(tiny(*settings), 1, replace(CPU, memory=share * needs(0, *settings)))
    assert (run.micro_batch, run.activations) == (most, ["keep"])


def test_a_full_card_is_not_slowed_for_nothing_and_needs_no_room_on_the_host():
    """The update sets the peak here."""
    recipe = load_recipe(["recipe=k3_1b", "curriculum.stages=[{length:8192,batch:8192,tokens:8192}]"])
    for host in (256, 8):
        assert settled(recipe, 1, replace(H100, memory=23.6 * GIB, host_memory=host * GIB)).activations == ["recompute"]


def test_eager_work_gets_room_beside_a_graph():
    def beside(ranks, *settings):
        (plan,) = Planner.of(load_recipe(["recipe=k3_proxy", *settings]), ranks, H100).plans()
        return plan.needed - plan.memory.total

    assert beside(2) > beside(2, "run.graphs=false") == 0
    assert beside(1, "model.vision.layers=1", "run.patches=32768") > beside(1, "model.vision.layers=1")


def test_planning_without_triton(monkeypatch, capsys):
    monkeypatch.setattr(report, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"Triton.*run.kernels=false"):
        main(["recipe=k3_tiny"])
    main(["recipe=k3_tiny", "run.kernels=false"])
    assert "Every stage fits" in capsys.readouterr().out


def test_too_little_host_memory_is_named():
    recipe = load_recipe(["recipe=k3_proxy", "run.activations=offload"])
    with pytest.raises(UserError, match=r"offloads an estimated.*host's memory is 0.0: set run.activations=auto"):
        settled(recipe, 1, replace(H100, host_memory=1e6))


def choice_of_this_rank(recipe, memories):
    with with_memory(memories[int(setup.os.environ["RANK"])]), setup.prepared(recipe):
        return recipe.run.micro_batch, recipe.run.activations


def test_ranks_with_unlike_memory_choose_alike(corpus):
    settings = [f"data.path={corpus}", LONG]
    ample, tight = on_ranks(2, choice_of_this_rank, tiny(*settings), [GIB, needs(1, *settings) / 2])
    assert ample == tight and tight[1] == ["keep", "recompute"]


def test_the_layouts_that_are_listed_fit(capsys):
    stages = "curriculum.stages=[{length:8192,batch:16384,tokens:16384},{length:16384,batch:16384,tokens:16384}]"
    arguments = ["recipe=k3_1b", stages, "run.activations=auto", "gpus=2", "gpu=A100", "gpu_gib=22"]
    main([*arguments, "layouts=2"])
    printed = capsys.readouterr().out
    assert "Not within 90% of the memory: stage 1, stage 2" in printed and "estimates" in printed
    layouts = re.findall(r"^  (parallel.*?)  #", printed, re.MULTILINE)
    assert len(layouts) == 2
    for layout in layouts:
        main([*arguments, "layouts=0", *layout.split()])
        assert "Every stage fits" in capsys.readouterr().out


def test_a_model_that_fits_nowhere(capsys):
    main(["recipe=k3_2p8t", "gpus=8"])
    printed = capsys.readouterr().out
    assert "2,779,931,834,976 parameters" in printed
    assert "parallel.pp=32 does not divide the 8 ranks" in printed and "No layout fits" in printed


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("gpus=0", "gpus=0 is out of range"),
        ("gpu=tpu", "gpu=tpu is not known: use one of a100"),
        ("gpu_gib=nan", "gpu_gib=nan is not a size"),
        ("run.micro_batch=half", "run.micro_batch=half is not a size"),
        ("run.micro_batch=[8,8]", "does not match the curriculum"),
    ],
)
def test_a_mistake_is_named(setting, message):
    with pytest.raises(UserError, match=message):
        main(["recipe=k3_tiny", setting])
