"""Validates the experiment trackers in `report_to`."""

from collections.abc import Iterable

from transformers.integrations import integration_utils

from pixelvl_core.errors import InputError

_PACKAGE_NAMES = {"azure_ml": "azureml-sdk", "flyte": "flytekit"}  # the others are named like their tracker


def require_trackers(tracker_names: Iterable[str]) -> None:
    """Raise `InputError` for a tracker that is unknown or not installed, before any model is loaded."""
    for name in tracker_names:
        if name not in integration_utils.INTEGRATION_TO_CALLBACK:
            supported_names = ", ".join(sorted(integration_utils.INTEGRATION_TO_CALLBACK))
            raise InputError(f"report_to has the unknown tracker {name!r}. Use none, or one of: {supported_names}.")
        if not _is_installed(name):
            raise InputError(
                f"report_to has {name!r}, which is not installed. "
                f"Run `pip install {_PACKAGE_NAMES.get(name, name)}`, or remove it from report_to."
            )


def _is_installed(tracker_name: str) -> bool:
    # transformers' list omits flyte, and omits azure_ml if mlflow is installed.
    if tracker_name == "flyte":
        return integration_utils.is_flytekit_available()
    if tracker_name == "azure_ml":
        return integration_utils.is_azureml_available()
    return tracker_name in integration_utils.get_available_reporting_integrations()
