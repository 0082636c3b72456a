"""MQTT: the connection, the topics, and the TLS that secures a session across the broker."""
