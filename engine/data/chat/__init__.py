"""Conversations: their formats, chat templates and the marks of their answers, raw or prepared."""
