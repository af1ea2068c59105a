"""Moved."""

from purestep.tasks.generative.chat_template import Conversation as Conversation  # SHIM
