"""The interface that the add-ons implement: rules, and the one driver that applies them."""
