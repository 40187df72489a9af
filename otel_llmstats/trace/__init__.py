"""Converts records to span data, and writes that to our exporters or an application's tracer."""
