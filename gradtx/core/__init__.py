"""The transformation type, and the driver that lifts rules to pytrees."""
