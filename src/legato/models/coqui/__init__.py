"""Trains a model that was written for Coqui Trainer."""
