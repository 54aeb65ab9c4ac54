"""Small seeded float models, each with samples, shared by the tests."""
