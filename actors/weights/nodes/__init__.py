"""Stages and holds weights on the nodes where replicas run, so that an update's bytes need not pass Ray's head."""
