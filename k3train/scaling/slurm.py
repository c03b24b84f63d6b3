"""Sends ladders to Slurm through submitit, as one job array. The jobs outlive the sweep, which finds them again."""

import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from k3train.errors import UserError, require
from k3train.scaling import records
from k3train.scaling.grid import Grid, Ladder
from k3train.scaling.ladder import climb
from k3train.scaling.local import Failures

SECONDS_BETWEEN_LOOKS = 2


class Job:
    def __call__(self, *arguments: Any) -> str | None:
        return climb(*arguments)

    def checkpoint(self, *arguments: Any) -> Any:
        """submitit queues this again when the job is pre-empted or out of time. Its points then resume."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


class Slurm:
    def __init__(self, grid: Grid) -> None:
        require(find_spec("submitit"), "launcher=slurm needs submitit: run pip install submitit.")
        import submitit

        self.config, self.folder = (config := grid.config), Path(grid.config.output, "slurm")
        parameters = asdict(config.slurm)
        options: dict[str, Any] = {"cpus_per_task": 4 * config.ranks} | (
            {} if grid.device == "cpu" else {"gpus_per_node": config.ranks}
        )
        for name, _, value in (option.lstrip("-").partition("=") for option in parameters.pop("options")):
            options[name.replace("-", "_")] = value or True
        require(shutil.which("srun"), "launcher=slurm finds no srun: run it on a cluster, or set launcher=local.")
        self.executor = submitit.SlurmExecutor(self.folder)
        self.executor.update_parameters(
            job_name="k3train", ntasks_per_node=1, additional_parameters=options, **parameters
        )

    def run(self, ladders: Sequence[Ladder]) -> Iterator[Failures]:
        """Yields now and then, until all have ended: the ladders that failed meanwhile, each with the reason."""
        from submitit import SlurmJob
        from submitit.core.utils import FailedJobError

        named, file = {ladder[-1].name: ladder for ladder in ladders}, self.folder / "jobs.json"
        ids = records.read(file).get("jobs", {})
        earlier: dict[str, Any] = {name: SlurmJob(self.folder, ids[name]) for name in named if name in ids}
        jobs = {name: job for name, job in earlier.items() if job.state != "UNKNOWN" and not job.done()}
        if new := [name for name in named if name not in jobs]:
            calls = [(named[name], self.config.ranks, self.config.checkpoints) for name in new]
            try:
                jobs |= zip(new, self.executor.map_array(Job(), *zip(*calls, strict=True)), strict=True)
            except FailedJobError as error:
                raise UserError(f"sbatch refused the jobs: {str(error).strip()} Change the slurm settings.") from None
            records.write(file, {"jobs": ids | {name: job.job_id for name, job in jobs.items()}})
        while jobs:
            time.sleep(SECONDS_BETWEEN_LOOKS)
            ended = {name: jobs.pop(name) for name in list(jobs) if jobs[name].done()}
            yield [
                (named[name], f"Job {job.job_id} did not finish it. See its log.txt, and {job.paths.stderr}")
                for name, job in ended.items()
                if not all(map(records.result, named[name]))
            ]

    def close(self) -> None:
        """Jobs go on."""
