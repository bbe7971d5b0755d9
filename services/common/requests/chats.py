"""What the router and the tokenizer both read from a chat's options."""

from ...protocol.common_pb2 import ChatOptions


def starts_a_turn(chat: ChatOptions) -> bool:
    return chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not chat.continue_final_message
