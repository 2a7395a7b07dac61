"""The settings of each feature, which `stepwise.settings.Settings` gathers."""
