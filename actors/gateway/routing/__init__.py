"""Sends each request to an engine, and moves it when that engine fails or drains."""
