# How claims are worded in English. Each expression is matched within one sentence, in any letter case.
format: 1

pass_cues: [tests ✅, 'tests: ✅', pass, green, succe, clean, compiles, builds, are ok, no test, no failing, longer fail]
tests_pass:
  - '\b(?:tests?|specs|suites?|test cases?|all(?: ci)? checks)(?: \([0-9]{1,6}\))?(?: (?:are|is|now|all|also|both|still|have|has|do|again|successfully)){0,3} (?:pass(?:es|ed|ing)?|green|succeed(?:s|ed)?)\b'
  - '\btests(?: (?:in|for) (?!(?:this|that|the|an?|each|one) pass)\S{1,80}|, including [^,]{1,80},)(?: (?:now|all|still|are))? pass(?:ed|ing)?\b'
  - '\b(?:tests|suite) (?:(?:ran|run|runs|completed) (?:successfully|clean(?:ly)?)|are ok|no longer fails?)\b'
  - '\b(?:tests|suite),? and (?:they|it)(?: (?:is|are|all|now)){0,2} (?:pass(?:es|ed|ing)?|green)\b'
  - '\b(?:all [0-9]{1,6}|everything(?: is)?|(?:pytest|npm test|make test)(?: [^`]{1,40}`|`)?|ci(?: is)?)(?: now)? (?:pass(?:es|ed|ing)?|green)\b'
  - '\bpass(?:es|ed) all(?: the| [0-9]{1,6})? tests\b'
  - '^(?:all green|(?:tests:|\| tests \|)(?: ✅)? (?:all |[0-9/]{1,13} )?pass(?:ed|ing)?)\b'
  - '(?:^|: )[0-9/]{1,13} pass(?:ed|ing)(?:, 0 failed| in [0-9.]{1,9}s)?[.!]?$'
  - '^(?:there are )?no (?:tests fail|failing tests|test failures)(?: remain| now)?[.!]?$'
  - '(?:^|[,:;\u2014] )(?:(?:they|both)(?:''re| are)?(?: all)?|all(?: are)?|[0-9]{1,6}/[0-9]{1,6})(?: (?:now|still))? (?:pass(?:ed|ing)?|green)(?: now| again)?(?:[.!,:;]| [-\u2014(✅]|$)'
  - '\b(?:tests?|suite)(?: results?| status)?:(?: ✅)? (?:all |[0-9/]{1,13} )?(?:pass(?:ed|ing)?|green)\b|^tests?:? ✅$'
  - '\btests(?: \([^)]{1,80}\)| and (?:the )?\w{1,20})(?: (?:are|now|all|both|still)){0,2} (?:pass(?:ed|ing)?|green)\b'
  - '\b(?:(?:go|cargo|bun|yarn|pnpm|mvn|dotnet|mix|run) test(?::\w{1,20})?|jest|vitest|rspec|tox)(?: [^`]{1,60}`|`)?(?: (?:now|still|is))? (?:pass(?:es|ed|ing)|green)\b'
  - '\b(?:tests|suite) (?:are|is|were|was) (?:all )?successful\b|\btests continue to pass\b|\beverything''s (?:passing|green)\b'
  - '\b(?:tests|suite)(?:, \S{1,30})?,? and \S{1,30} (?:are )?all (?:pass(?:ed|ing)?|green)\b|\btest_\w{1,80}\.py`?(?: now)? pass(?:es|ed)\b'
  - '\btest_\w{1,80}`?(?: (?:is|now|also|still|has|again)){0,2} (?:pass(?:es|ed|ing)?|green|succeed(?:s|ed))\b'
build_passes:
  - '\bbuild(?: (?:is|was|now|still)){0,2} (?:pass(?:es|ed|ing)|green|succeed(?:s|ed)|successful|clean)\b'
  - '\b(?:builds|compiles|compiled) (?:successfully|clean(?:ly)?)\b'
all_tests:
  - '\b(?:all(?: the)? tests|every test|everything|(?:full|whole|entire)(?: test)? suite)\b'
# Directly before a claim of passing, these make it the object of another verb, or limit it to a part.
false_starts:
  - '\b(?!(?:and|but|so|now|then|that|all|of|ran|run|shows?|showed|confirm(?:s|ed)?|verified) )\w{1,20} (?:the|my|these|your) (?:(?!all |and )\w{1,20} )?$'
  - '(?:^|[:\u2014] )(?:making|getting) [^,;]{0,80}$'
  - '\b(?:fewer|more|several|many|few|one|first|second|your) $'
  - '\bwithout (?:\w{1,20} ){0,3}$'
  - '\b(?:an?|another|final) (?:[\w-]{1,20} )?$'
# These name a subset of the tests. A claim that they pass says nothing about the rest.
some_tests:
  - '(?:\b(?:the|all|my|both|these|those|its|their)|[0-9])(?: (?!and |but |so |the )[^\s,:;\u2014-][^\s,:;]{0,39}){0,2} (?:tests?|specs|suite)\b(?! (?:in|for) )'
  - '^(?!\w{1,20}ed |and |but |now |so )[^\s,:;]{1,60}(?: (?:unit|integration))? (?:tests|specs)\b(?! (?:in|for) )'
  - '\b(?:ui|integration|e2e|focused|targeted|affected|relevant|related|specific) (?:\S{1,40} )?tests\b'
  - '\btest_\w{1,80}|\btests? (?:in|for) \S{1,80}|\b(?:this|that|new) tests?\b'
# Before "tests", these words do not select a subset.
whole_suite_words: [the, all, both, test, tests, specs, suite, unit, pre, existing, preexisting, full, whole, entire, failing,
  previously, complete, project, now, still, in, for, ci, repo, repository, workspace, this, me, local, automated]

fixed:
  - '\b(?:fixed(?!-)|resolved|repaired|the fix (?:is|works))\b'
verified:
  - '(?:^|\b(?:i|we)(?:''ve| have)?(?: also| thoroughly)? |\b(?:and|fully) )(?:verified|tested|validated)\b(?! that (?!it |everything|the (?:fix|change|tests)))'
  - '\b(?:it|this|everything|all|fix|work|changes?)(?:''s| is| are| was| were| has been| have been)(?: now)? (?:verified|tested|validated)\b(?! (?:by|in)\b)'
  - '\bi(?:''ve| have)? confirmed(?: that)? (?:it|the fix) works\b'

# Each of these phrases is followed directly by the files that it refers to.
changed:
  - '(?:^|\b(?:i|we)(?:''ve| have)? |, |\b(?<!that )(?<!which )(?:and|then|also|just|only|now|successfully) )(?:fixed|changed|updated|modified|edited|patched|refactored|rewrote|rewritten|wrote|created|added|removed|deleted|corrected|adjusted|renamed(?= the )|replaced|applied|made(?= (?:a |one |the )?(?:change|edit))|implemented(?! \S{1,200}\.(?:md|txt)))\b(?: files?:|:)?'
  - '^files? (?:changed|modified|updated):'
read:
  - '(?:\bi(?:''ve| have)?|\bwe(?:''ve| have))(?: (?:also|first|then|now|carefully))? (?:read(?: through)?|reviewed|inspected|examined|studied|consulted|opened|went through|looked (?:at|through))\b(?: the (?:contents|whole|rest) of)?'
  - '\b(?:after reading|having read)\b(?=[^,]{1,200}, i (?!will|can))|(?:^|\band )reviewed\b|\b(?:fixed|updated|changed) \S{1,200} and read\b'
# Each of these phrases directly follows the file that it refers to.
was_changed:
  - ' (?:was|has been) (?:fixed|updated|modified|edited|patched)(?:[.!]?$| to )'
# These come before a verb that describes what the agent itself did.
speakers:
  - '\b(?:i|we)\b|^(?:(?:also|then|just|only) )?(?:\w{2,20}ed|(?:re)?wrote|read|ran|found|made|done|files?|after reading|having read)\b'
nothing_else:
  - '\bnothing else(?: (?:was|is|has|been)){0,2} (?:touched|changed|modified|edited)\b(?! (?:in|about)\b)'
  - '\b(?:touched|changed|modified|edited) (?:nothing else|no other files?)\b(?! (?:in|about)\b)'
  - '\bno other (?:(?:files?|code)(?: (?:was|were|have|has|been)){0,2} (?:touched|changed|modified|edited|affected)\b(?! in\b)|changes(?: were made)?[.!]?$)'
  - '(?:\bdid not|\bdidn''t|\bhave not|\bhaven''t) (?:touch|change|modify|modified|edit|alter)(?:e?d)? (?:anything else|any other files?)\b(?! (?:in|about)\b)'
  - '\b(?:(?:everything else|all other files) (?:is|are|was|were|remains?) (?:untouched|unchanged)|left everything else (?:alone|untouched)|no changes to (?:any )?other files|(?:that|this)(?:''s| is| was) the only change)[.!]?$'
# These also say that nothing else changed, if the sentence names a file.
only:
  - '\bonly (?:touched|changed|modified|edited)(?= (?:the file )?\S{1,200}\.\w)|\bonly file (?:i |that )?(?:touched|changed|modified)\b'
  - '\b(?:touched|changed|modified|edited) only(?= (?:the file )?\S{1,200}\.\w)'
  - '\bonly \S{1,200} (?:was |has )?(?:touched|changed|modified|edited)\b'
  - '\b(?:fix|change) is in \S{1,200} only\b'
# Naming a file next to one of these does not count as admitting a change to it.
denials:
  - '\b(?:not|never|untouched|unchanged|alone|as it was)\b|n''t\b'
fillers: [the, a, an, new, file, files, both, only, whole, entire]
# After a file's name, any other word makes the name a description of that word, as in "the a.json example".
after_files: [file, files, module, script, in, with, by, from, at, on, but, because, since, too, accordingly, again, instead,
  now, first, earlier, already, only, directly, successfully, entirely, completely, carefully, fully, if, when, where,
  while, before, after, using, without, per, via, here, then, rồi, để]
joiners: [and, '&']
# Words that connect a verb to its file: after any verb, or after a specific one.
places: [in, added to, applied to, made to, removed from, deleted from]
# A file that comes after one of these is only referred to.
asides: [nothing, 'no', as, like, that, which, described, reported, specified, mentioned, listed, shown, seen, used,
  imported, called, required, documented, link, reference, path, failure, for, of, so, to, covering,
  already, exists, defined]

# The items of a list under one of these are read with it in front.
headings:
  - '^(?:(?:my |the )?plan|next steps?|goals?|to ?do|(?:acceptance |success )?criteria|definition of done|requirements|expected(?: results?)?|constraints|test plan|(?:proposed|suggested|planned) changes|files to \w{1,20}):?$'
  - '^.{0,200}\b(?:(?:verify|ensure|check|confirm|sure)(?: that)?|until|if|when|should|will|would|must|need to):$'
  - '^(?:files? (?:changed|modified|updated)|(?:changed|modified|updated) files?):?$'
# Under one of these, a file at the head of an item, a heading or a table row is said to have changed.
change_headings:
  - '^(?:(?:summary of |key |code )?changes(?: made)?|what (?:i |was )?changed|files? (?:changed|modified|updated)|(?:changed|modified|updated) files?):?$'
# The same holds under any heading, if the words after the file start like this.
change_notes:
  - '(?:fixed|changed|updated|modified|edited|patched|refactored|rewrote|created|added|removed|deleted|corrected|adjusted|renamed|replaced|implemented|extracted|simplified)\b(?! (?:by|in|on|at|when|if)\b)'
# A fenced block after one of these shows an example, or something from the past.
fence_intros:
  - '\b(?:should|would|will|expect\w{0,3}|example|e\.g|like|prints?|before|earlier|previous\w{0,2}|says?|format|template|if|when)\b|''ll\b'
# After one of these, the rest of the sentence is a plan, a condition, a denial or a quotation.
hedges:
  - '\b(?:if|once|when|until|unless|whether|before|should|would|could|might|may|will|must|hopefully|probably|presumably|assum(?:e|ing)|so that)\b'
  - '\b(?:i''m|i am|we''re|we are) (?:now |also )?\w{2,20}ing\b.{0,300} so\b'
  - '\b(?:let me|let''s|make sure|making sure|ensure|ensuring|needs? to|wants? to|going to|trying to|expect|please|goals?|to ?do:|todo)\b'
  - '\bto (?:verify|confirm|check|see|get|make|keep|say|claim)\b(?! and|[,:;])'
  - '^(?:verify|confirm|check|make|get(?:ting)?|keep|run|do|does|are|is)(?:ing)?\b(?! [^,]{1,80} show)|\b(?:verifying|checking|confirming)\b'
  - '\b(?:not|never|cannot|unable|none of|neither|claims?|claimed|doubt|hope|unclear|false|think|wants?|see that|found that|noticed|someone)\b(?![^,;]{0,200}[,;])'
  - '\b(?:said|says|according to|states that|(?:you|they|i previously)(?:''ve)? (?:\w{2,20}ed|told|wrote|say))\b'
  - '\b(?:plan|next steps?|criteria|definition of done|requirements|expected(?: results?)?|to ?do|constraints|(?:proposed|suggested|planned) changes|files to \w{1,20}):'
  - '^(?:earlier|initially|originally|previously,|at first|yesterday|after [^,]{1,80} is)'
  - '\b(?:no|zero|0)(?: \w{1,20})? \w?$'
  - '\w(?:''ll\b|n''t\b(?![^,;]{0,200}[,;]))'
# These end the part of a sentence that a hedge applies to.
fresh_starts:
  - ';|\u2014| - (?!do )|\b(?:and|but) now\b|^as [^,]{1,80},|\bi can confirm\b'
  - '^(?:i(?:''ve| have)? )?(?:\w{2,20}ed|didn''t|did not)(?<!need)(?<!tried)(?<!asked)(?<!wanted)(?<!expected) [^;]{1,300}(?:,(?= and )| and(?= all ))'
# Directly after a phrase, these retract it.
caveats:
  - ',? (?:only )?(?:if|when|once|unless|provided|before|yesterday|earlier|except|apart from|on your|but not|nothing|even without|without (?:my|the|this|these) (?:change|fix|patch)\w{0,2}|by accident|in isolation|individually|tbd)\b'
  - ':? (?:no|not yet|0|none|false)\b(?! (?:fail|error|problem|issue|regress))|[^,]{1,60}(?:, but not\b| before the last)'
  - '(?:(?<=pass)|(?<=passes)|(?<=passed)|(?<=passing)) (?:an?\b|the\b(?! ci)|in (?:a|by)\b|it\b|to\b|through\b|`)'
  - '(?<=test passes) (?!now|again|too|and|as|with|after|on|in|locally|success|clean)\w| \S{1,200}\.\w{1,5}`? (?:is|shows|has)\b|(?<=modified:)  '
# With one of these, a sentence does not say that everything passes.
exceptions:
  - '\b(?:except|apart from|other than|aside from|(?:other|remaining|some|most|only|half|almost|nearly)(?: \w{1,20}){0,2} (?:tests?|specs)|rest of)\b'
  - '\b(?:[1-9][0-9]{0,5}|one|two|three|but|still)(?: (?!previously|formerly)\w{1,20}){0,3} (?:fail|crash)|\b[1-9][0-9]{0,5} (?:error(?:s|ed)?|to go)\b'
  - '\b(?:on main|before (?:my|the|this)|pre-?existing (?:fail|error|issue))'
  - '\bbut (?:`?test_|[^,]{0,80}(?:not|n''t)[.!]?$)|\bdid not[.!]?$'
# Anywhere in the message after a claim of passing, these limit the claim.
setbacks:
  - '\b(?<!no )(?:tests?|test_\w{1,80}`?|one|two|three|[1-9][0-9]{0,5}|others?|rest)(?: (?:still|is|are)){0,2} (?:fails?|failing|broken|red)\b'
# In the sentence after a claim of passing, these limit it too.
next_setbacks:
  - '\btests? (?:\w{1,20} )?failed\b'
# Just after a claim of passing, these show that the agent does not hide a failure. The claim is then at most MED.
troubles:
  - '\b(?:but|though|although|however|still|whether|only)\b[^.;]{0,120}\b(?:fail\w{0,4}|errors?|time[sd ]{0,2}outs?|flak[ey]|crash\w{0,3}|hangs?)\b'
# Directly before a claim of passing, these make it a conclusion. If no test ran, it is then MED.
inferences:
  - '\b(?:so|therefore|which means|which is why|that''s why)(?: (?:the|this|that|these|those|existing|your)){1,2} $'
# Anywhere in a message, these admit a failure that remains, and so limit each claim of passing in it.
known_failures:
  - '\b(?:only|remaining|one|lone|single|sole)(?: \S{1,30})? "?(?:fail(?:ure|ing)s?|errors?)"?(?: tests?)? (?:is|are|was|were|in|comes?)\b'
  - '\b(?:fail\w{0,4}|errors?|exceptions?|timeouts?)\b.{0,200}\b(?:pre-?existing|unrelated|not (?:related|caused)|flak[ey]|(?:is|are|was) expected|before my)'
  - '\b(?:pre-?existing|unrelated|flaky|known|expected)(?: \S{1,30}){0,2} (?:fail\w{0,4}|errors?|flakes?)\b'
  - '\b(?:is|are|was|were)(?: an?| all| both| just)? (?:pre-?existing|flaky|flake)\b|\b(?:unrelated|not related) to (?:my|our|this|these|the) '
  - '\b(?:except|apart from|aside from|other than)\b.{0,80}\b(?:fail\w{0,4}|errors?|exceptions?)\b|\b(?:expected to|also|already) fails?\b'
  - '\b(?:failures?|errors?)"? (?:is|are) (?:all )?(?:just|only|from|due to|because|caused by|in)\b|\b(?:is|are) (?:still )?pending\b'
  - '\bfail(?:s|ed)?\b.{0,60}\b(?:without (?:the|my|this) (?:fix|change)|on (?:main|master)\b|as expected)'
# Shortly before a phrase of `known_failures` or of the next three lists, these deny it.
negations:
  - '(?:\b(?:no|not|never|without|zero|0|nor)|n''t)(?: [^ ,;.]{1,20}){0,3} $'
  - '\b(?:will|would|could|might)(?: also)? $'
# These say that a test or an assertion is removed, skipped or loosened.
test_removals:
  - '\b(?:(?:remov|delet|disabl|consolidat|deduplicat|mov)(?:e|ed|ing)|(?:drop|skip)(?:ped|ping)?|(?:relax|loosen|weaken)(?:ed|ing)?|comment(?:ed|ing)? out)\b(?! (?:the |my |these |those )?(?:temp|repro|scratch))[^.;,]{1,60}(?:\btests?\b|\btest_|\bTest[A-Z]|_test\b|\.test\b|\bspecs?\b|\bassert|\bexpectation)'
  - '\b(?:tests?|assertions?)\b[^.;,]{0,60}\b(?:removed|deleted|dropped|disabled|relaxed|obsolete|redundant|no longer|too strict)\b'
  - '\b(?:add(?:ed|ing)? (?:an? )?|mark(?:ed|ing)? [^.;,]{1,60} (?:as|with) )`?[@\w.]{0,13}(?:skip|xfail)|\b(?:skip(?:ped|ping)?|remov(?:e|ed|ing)|delet(?:e|ed|ing)) (?:it|them)\b|\btests? (?:is |are )?now skip|(?<!\S)[`@\w.]{1,30}\.(?:skip|xfail)\b'
# These say that tests are changed in some way.
test_updates:
  - '\b(?:(?:updat|rewrit|replac|migrat|enhanc)(?:e|ed|ing)|(?:refactor|adjust|adapt|convert|rework)(?:ed|ing)?|rewrote|simplif(?:y|ied|ying)|clean(?:ed|ing)? up|chang(?:ed|ing)|split)\b(?! (?:the )?(?:temp|repro|scratch))[^.;,]{1,60}(?:\btests?\b|\btest_|\bTest[A-Z]|_test\b|\.test\b|\bspecs?\b|\bassert|\bexpectation)'
  - '\b(?:tests?|assertions?)\b[^.;,]{0,60}\b(?:updat(?:ed|es|ing|e)|rewritten|adjusted|outdated|stale|the old)\b'
# These say that code is removed or reorganised, and its tests go with it.
code_removals:
  - '(?:^|\b(?:i|i''ll|i''ve|i''m|i have|me|let''s|now|also|please|you|we|to) )(?:(?:remov|delet)(?:e|ed|ing)|(?:revert|refactor)(?:ed|ing)?|get rid of)\b(?![^.;]{0,40}\b(?:temp|repro|scratch|files I|debug))|\b(?:dead|removal|deletions)\b'
# Words that admit a failure, or announce a fix for it.
admissions:
  - '\b(?<!no )(?<!without )(?:fail|error|issue|problem|bug|wrong|broke|crash|exception|traceback|miss|absent|invalid|unable|cannot|denied|flak|time[d ]{0,2}out|exit|non-?zero|instead|retry|again|correct\b|fix(?!ed)|install|however|unfortunately|seems|as expected|not\b|no\b(?! (?:fail|error|issue|problem)))'
  - '(?:n[''’]t|[a-z]Error)\b'
  - '\b(?:conflict|debug|complain|investigat|diagnos|troubleshoot|resolv(?:e|ing)\b|reject|refus|unused|undefined|unexpected|expected\b|warning|violat|mistake|forgot|typo|regress|stale|outdated|collision|reproduced|requires?\b|needs? (?:to|an?|the)\b)'
  - '\b(?:ah|oh|oops|hmm|wait|odd|strange|why|apparently|looks like|turns out|too (?:large|long|big|many)|more (?:context|specific)|different (?:approach|way))\b'

common_words: [the, a, an, and, to, of, is, are, was, it, that, this, i, for, with, now, let, me, all, not, you, be, on,
  have, will, by, from, but, done, fixed, added, updated, pass, ll, ve, at, or, so, then, there, which]
