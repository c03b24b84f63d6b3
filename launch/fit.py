"""Fit scaling laws, with 95% intervals, to a sweep or to any CSV file of runs.

    python launch/fit.py runs=runs.csv output=fit
    python launch/fit.py runs=runs.csv output=fit 'budgets=[1e21]' 'forecast=[[1e9,2e10]]' baseline=k2

runs=       a sweep's folder, or a CSV file with the columns params, tokens and loss,
            and optionally name, variant, flops, budget, status, lr and batch
output=     the folder for fit.json, report.html and the plots
budgets=    FLOPs to find the best size and tokens for (default: 1, 10 and 100 times the largest run)
forecast=   runs to forecast, each as [params,tokens]
baseline=   the variant that compute multipliers compare with (default: the weakest)
outliers=   drop (the default) leaves out and names runs far from the others' law; keep only names them
leave_out=  runs to leave out, by name or line number, as in [17,18]
keep=       runs that stay in however far they are from the law
draws=      the number of bootstrap fits (default: 1000)

docs/reports.md gives the method and its limits.
"""

from k3train import cli
from k3train.errors import require


def main(arguments: list[str]) -> None:
    from k3train.config.load import load
    from k3train.fitting.config import FitConfig

    config = load(FitConfig, arguments)

    from k3train.fitting.study import analyse
    from k3train.report.sweep import publish

    study = analyse(config)
    require(study.fits, study.refusal)
    publish(config, study)


if __name__ == "__main__":
    cli.run(main, __doc__)
