"""The config's `[env]` table."""

from typing import Any, Literal

from grpo_lab.core.settings import Json, Settings, setting


class EnvOptions(Settings):
    """A registered environment's subclass adds its options, which appear in the form."""

    name: str
    thinking: Literal["auto", "on", "off"] = setting(
        "auto", "Thinking", "For a chat template that has the switch, as Qwen3's does.", advanced=True
    )
    tools: Json[list[dict[str, Any]]] | None = setting(
        None, "Tools", "A JSON list of tool schemas for the chat template.", widget="long", advanced=True
    )
    chat_template_kwargs: Json[dict[str, Any]] | None = setting(
        None, "Chat template arguments", "A JSON object of further ones.", widget="long", advanced=True
    )
    image_options: Json[dict[str, Any]] | None = setting(
        None, "Image options", 'For the model’s image processor, like {"do_image_splitting": false}.', advanced=True
    )

    @property
    def template_arguments(self) -> dict[str, Any]:
        arguments = dict(self.chat_template_kwargs or {})
        if self.thinking != "auto":
            arguments["enable_thinking"] = self.thinking == "on"
        if self.tools:
            arguments["tools"] = self.tools
        if self.image_options:
            arguments["image_options"] = self.image_options
        return arguments

    @property
    def earlier_format(self) -> int | None:
        """The format of the stored run that these come from, if its problems were made differently then."""
        return None


class RowsOptions(EnvOptions):
    """Of a task that may read rows."""

    run_format: int | None = None  # no setting: a stored run of an earlier format reads its rows as it always did

    @property
    def earlier_format(self) -> int | None:
        return self.run_format
