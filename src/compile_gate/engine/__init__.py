"""The one loop: measure, judge, and measure what the judge still asks for. It never imports torch."""
