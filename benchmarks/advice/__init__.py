"""Does the report's first advice gain what the report says, once it is followed?"""
