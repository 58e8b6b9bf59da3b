"""Turns the settings of older trainers into recipes. Each trainer's file is a table of rules."""
