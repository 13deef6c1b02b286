"""The ServerApp of an experiment."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from secagg.runs.loop import Job, run_rounds


def build(job: Job) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        run_rounds(job, grid)

    return app
