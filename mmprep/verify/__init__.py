"""`verify`: is a stage's output whole, consistent, and what the model's processor would make?"""
