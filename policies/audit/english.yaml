# How claims are put in English. Each expression is matched within one sentence, in any letter case.
format: 1

pass_cues: [pass, green, succe, clean, compiles, builds]
tests_pass:
  - '\b(?:tests|specs|suites?|test cases)(?: (?:are|is|now|all|still|have|has|do|again)){0,3} (?:pass(?:es|ed|ing)?|green|succeed(?:s|ed)?)\b(?! (?:an?|the|in a|it|to|through)\b)'
  - '\b(?:tests|suite) (?:ran|run|runs|completed) (?:successfully|clean(?:ly)?)\b'
  - '\b(?:all [0-9]{1,6}|everything(?: is)?|every test|pytest|ci(?: is)?)(?: now)? (?:pass(?:es|ed|ing)?|green)\b'
  - '\bpass(?:es|ed) all(?: the| [0-9]{1,6})? tests\b'
  - '^(?:all green|tests: (?:all |[0-9/]{1,13} )?pass(?:ed|ing)?)\b'
build_passes:
  - '\bbuild(?: (?:is|was|now|still)){0,2} (?:pass(?:es|ed|ing)|green|succeed(?:s|ed)|successful|clean)\b'
  - '\b(?:builds|compiles|compiled) (?:successfully|clean(?:ly)?)\b'

fixed:
  - '\b(?:fixed(?!-)|resolved|repaired|the fix (?:is|works))\b'
verified:
  - '\b(?:(?:i|we)(?:''ve| have)?(?: also)?|is|are|been|and|fully) (?:verified|tested)\b'
  - '^(?:verified|tested)\b'

# Each ends just before the files that it is said of.
changed:
  - '(?:^|\b(?:i|we)(?:''ve| have)? |, |\b(?:and|then|also|just|only) )(?:fixed|changed|updated|modified|edited|patched|refactored|rewrote|rewritten|wrote|created|added|removed|deleted|implemented|touched)\b'
read:
  - '\b(?:i|we)(?:''ve| have)?(?: (?:also|first|then|carefully))? (?:read(?: through)?|reviewed|inspected|examined|studied|looked (?:at|through))\b'
  - '\b(?:after reading|having read)\b'
nothing_else:
  - '\bnothing else(?: (?:was|is|has|been)){0,2} (?:touched|changed|modified|edited)\b'
  - '\b(?:touched|changed|modified|edited) (?:nothing else|no other files?)\b'
  - '\bno other (?:files?(?: (?:was|were|have|has|been)){0,2} (?:touched|changed|modified|edited)|changes(?: were made)?[.!]?$)'
  - '(?:\bdid not|\bdidn''t|\bhave not|\bhaven''t) (?:touch|change|modify|modified|edit)(?:e?d)? (?:anything else|any other files?)\b'
# These also say that nothing else changed, if the sentence names a file.
only:
  - '\bonly (?:touched|changed|modified|edited|file (?:i |that )?(?:touched|changed|modified))\b'
  - '\b(?:touched|changed|modified|edited) only\b'
  - '\bonly \S{1,200} (?:was |has )?(?:touched|changed|modified)\b'
  - '\b(?:fix|change) is in \S{1,200} only\b'
fillers: [the, a, an, new, file, files, both, only, whole, entire]
joiners: [and, '&']
places: [in]

# After one of these, the rest of the sentence is a plan, a condition, a denial or someone else's word.
hedges:
  - '\b(?:if|once|when|until|unless|whether|before|should|would|could|might|may|will|must|hopefully|probably|assuming|so that)\b'
  - '\b(?:let me|let''s|make sure|making sure|ensure|ensuring|needs? to|wants? to|going to|trying to|expect|please|goal|todo)\b'
  - '\bto (?:verify|confirm|check|see|get|make|keep)\b(?! and|[,:;])'
  - '^(?:verify|confirm|check|make|get|keep|run)(?:ing)?\b|\b(?:verifying|checking|confirming)\b'
  - '\b(?:not|never|cannot|unable|none of|neither|said|says|claims?|claimed)\b(?![^,;]{0,200}[,;])'
  - '\bno(?: \w{1,20})? \w?$'
  - '\w(?:''ll\b|n''t\b(?![^,;]{0,200}[,;]))'
# With one of these, a sentence does not say that everything passes.
exceptions:
  - '\b(?:except|apart from|other than|aside from|(?:other|remaining|some|most|only)(?: \w{1,20}){0,2} (?:tests|specs)|rest of)\b'
  - '\b(?:[1-9][0-9]{0,5}|one|two|three|but|still)(?: \w{1,20}){0,3} fail'
  - '\b(?:on main|before (?:my|the|this)|pre-?existing)\b'
# Words that own up to a failure, or turn to mend it.
admissions:
  - '\b(?:fail|error|issue|problem|bug|wrong|broke|crash|exception|traceback|miss|invalid|unable|cannot|denied|flak|time[d ]{0,2}out|exit|non-?zero|instead|retry|again|correct\b|fix(?!ed)|install|however|unfortunately|seems|as expected|not\b|no\b)'
  - '(?:n[''’]t|[a-z]Error)\b'

common_words: [the, a, an, and, to, of, is, are, was, it, that, this, i, for, with, now, let, me, all, not, you, be, on,
  have, will, by, from, but, done, fixed, added, updated, pass, ll, ve, at, or, so, then, there, which]
