"""Converts records to metric values, for our aggregations or an application's meter."""
