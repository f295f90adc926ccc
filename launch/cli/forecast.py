"""`--dry_run`: shows what a run would do."""

from tfdpsc.components.pipelines import dry_run
from tfdpsc.components.pipelines.dry_run import Forecast
from tfdpsc.components.pipelines.run import Request
from tfdpsc.components.progress import Progress, duration
from tfdpsc.errors import UnmetError
from tfdpsc.launch.cli.terminal import show_plan
from tfdpsc.selection.settings import Target


def show_dry_run(request: Request) -> None:
    """Spends nothing, and leaves no new folder."""
    with Progress() as progress:
        forecast = dry_run.forecast_of(request, progress)
    _show(forecast, request.settings.target)
    if forecast.problems:
        raise UnmetError(" ".join(forecast.problems))


def _show(forecast: Forecast, target: Target) -> None:
    print("Dry run: nothing was spent.")
    show_plan(forecast.privacy)
    print(f"Limit: ε = {forecast.limit:g} in all")
    print(f"Model: {forecast.family}, with no unsafe layers; {forecast.engine} engine")
    print(f"Estimated training time: {duration(forecast.seconds)}")
    verdict = (
        "; enough to try --target_risk" if target.target_risk and not forecast.problems else ""
    )
    print(f"Calibration: about {forecast.calibration_rows:,.0f} records{verdict}")
