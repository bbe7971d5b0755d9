"""How conversations must be rewritten for one chat template."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Style:
    """The defaults leave a conversation as OpenAI's API has it. Any other value works around a template's gap."""

    roles_with_parts: frozenset[str] = frozenset()  # Their content must be a list of parts, and never a string.
    developer_as_system: bool = False
    one_system_turn: bool = False  # The system turns at the start are joined.
    late_system_as_user: bool = False  # It stays in its place, so that the prompt before it stays cached.
    # After a tool's result, it is added to that result. A user's turn would make the template rewrite earlier turns.
    late_system_in_result: bool = False
    system_in_user_turn: bool = False
    needs_user_turn: bool = False
    starts_with_user: bool = False
    roles_alternate: bool = False  # Consecutive turns with the same role are joined.
    no_empty_turns: bool = False

    tools_in_system_turn: bool = False  # As JSON text, in that turn's own `tools`.
    tools_need_description: bool = False
    tools_as_text: bool = False

    arguments_as_text: bool = False
    null_content_with_calls: bool = False
    mistral_ids: bool = False
    kimi_ids: bool = False
    results_need_name: bool = False
    one_call_a_turn: bool = False
    text_before_calls: bool = False  # An assistant's text gets a turn of its own.
    reasoning_beside_calls: bool = False  # The reasoning then stays with the calls, and does not go with the text.
    reasoning_as_part: bool = False  # As the first part of the content, whose type is `thinking`.

    # A round is a turn with calls, and the results after it. These rounds are written as plain text.
    calls_as_text: bool = False
    results_as_user: bool = False
    plain_if_text_beside_calls: bool = False
    plain_if_no_call: bool = False  # A history that was trimmed may start at a result.
    plain_if_unanswered: bool = False
    plain_if_user_follows: bool = False
