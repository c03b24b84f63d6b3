"""Write one self-contained HTML page of a run, finished or not, or of a sweep.

    python launch/report.py run.dir=runs/k3_small

run.dir=  a run's folder, or a sweep's
output=   the page to write, or a folder for it (default: report.html in run.dir)
depth=    true or false: whether to measure the depth-attention weights, from the newest
          checkpoint on the CPU (default: for models of up to 2B parameters)
store=    the run's token store, if it has moved

docs/reports.md describes the pages.
"""

from k3train import cli


def main(arguments: list[str]) -> None:
    from k3train.config.load import load
    from k3train.report.config import ReportConfig

    config = load(ReportConfig, arguments)

    from k3train.report.folder import report

    print(f"Wrote {report(config)}")


if __name__ == "__main__":
    cli.run(main, __doc__)
