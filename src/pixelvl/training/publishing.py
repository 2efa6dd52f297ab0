"""A trainer's `push_to_hub`."""

from pathlib import Path
from typing import Any

from transformers import Trainer

from pixelvl.hub.loaded_models import push_loaded
from pixelvl_core.errors import InputError


class PushToHubMixin(Trainer):
    """Uploads only the model. `Trainer` would upload its whole output directory, with pickles and local paths."""

    def push_to_hub(self, commit_message: str | None = None, blocking: bool = True, **options: Any) -> Any:
        """Upload the model to `hub_model_id`. A new repository is private unless `hub_private_repo` is False.

        Args:
            commit_message: The message of the commit.
            blocking: Part of `Trainer`'s signature. The upload always blocks.
            **options: The options of `pixelvl.hub.push_to_hub`.

        Returns:
            The result of the upload on the main process, and None on the others.
        """
        if self.is_fsdp_enabled:
            raise InputError("Under FSDP no process has the whole model. Call `save_model`, then run `pixelvl push`.")
        if not self.args.should_save:
            return None
        defaults: dict[str, Any] = {
            "token": self.args.hub_token,
            "revision": self.args.hub_revision,
            "public": self.args.hub_private_repo is False,
        }
        overrides = {name: value for name, value in options.items() if value is not None}
        return push_loaded(
            self.accelerator.unwrap_model(self.model),
            self.args.hub_model_id or Path(self.args.output_dir).absolute().name,
            processor=self.processing_class,
            commit_message=commit_message,
            **defaults | overrides,
        )

    def init_hf_repo(self, token: str | None = None) -> None:
        """Do nothing, since `push_to_hub` creates the repository."""

    def create_model_card(self, *args: object, **kwargs: object) -> None:
        """Do nothing, since `push_to_hub` generates the card. TRL's would describe a text model."""
