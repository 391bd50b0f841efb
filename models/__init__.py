"""The starter bundles, installed as the package `pdwatch_models`."""
