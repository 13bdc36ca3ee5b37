"""Parses reasoning and tool calls. One description of a format serves to read, write and enforce it."""
