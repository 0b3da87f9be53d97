"""Delivery of events, availability and zone states to an MQTT broker."""
