"""Saying what each person is doing: Context-Aware RCNN."""
