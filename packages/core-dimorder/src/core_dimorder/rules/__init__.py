"""The interface that the add-ons implement: rules, their driver, and the classes that run it."""
