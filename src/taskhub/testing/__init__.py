"""Test support: the contract suite for backends, and fixtures for apps."""
