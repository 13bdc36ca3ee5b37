"""Turns a request's messages, images and documents into a prompt."""
