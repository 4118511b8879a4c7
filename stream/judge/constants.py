"""The constants of the judge, each with its reason. docs/score.md describes the model.

A name that ends in `_SCORES` is a multiple of --page-score. `diagnose` imports this too, so it must not
need numpy.
"""

# Measure

# Samples that are kept. This holds four bursts of a fault that comes every 24 s.
HISTORY = 48
# --page-after-s is cut into this many samples if the steps allow, and never into fewer than the least.
SAMPLES_IN_SPAN, LEAST_SPAN_SAMPLES = 4, 3
# A span that is this part of a sample too short is long enough, so that rounding adds no sample.
SPAN_SLACK = 0.01
# Counters whose rates differ by less than this factor differ only by where the sample was cut.
SAME_RATE = 1.5
# Nothing longer is taken for one step.
LONGEST_STEP_US = 180_000_000
# Kernels are compiled and tuned in the first steps, so a job is young for this long.
YOUNG_US = 3 * LONGEST_STEP_US
# A collective that stays away for this many times its longest gap has stopped.
OVERDUE_GAPS = 3
# A collective must run this many times less often to take over counting the steps.
RARER = 3
# Send and Recv that come in this many times fewer windows than the steps serve a start-up or a checkpoint.
RARE_SENDS = 8
# A gap between gradient buckets is at least this many times their usual spacing.
GAP_SPACINGS = 1.5
# A forward pass, with the first bucket's backward pass, takes at least this part of a step. Few pauses do.
FORWARD_SHARE = 0.3
# The gap that it leaves must follow the same number of buckets this often, with at most one exception.
# The next gap is overdue after this many times that number.
FORWARD_REPEATS, FORWARD_OVERDUE = 3, 1.5
# In a shorter step, that gap is lost among the dumps.
LEAST_COUNTED_STEP_US = 3_500_000
# Records that are closer together than this may all be of one dump.
WRITING_DUMP_US = 100_000
# The number of buckets in a step that can be counted from those gaps.
BUCKETS = range(2, 101)
# Their sizes show it too, once so many runs of that many have had the same bytes.
CYCLE_REPEATS = 4
# That is looked for in this many windows, which hold three steps of a minute.
CYCLE_WINDOWS = 128
# How many buckets are assumed in a step that is too short to count them.
ASSUMED_BUCKETS = 8
# Collectives that are closer together than this pass through several steps before anything can page.
QUICK_US = 300_000
# How often a slower one must have run before the first step is surely over: if it blocks, and otherwise.
FIRST_STEP_BLOCKING, FIRST_STEP_OVERLAPPED = 9, 30
# Peers with less own time than this wait all through their backward pass.
QUEUED_OWN_SHARE = 0.3
# Independent values keep their direction a third of the time, and values that carry over about half.
CARRY_OVER_SHARE = 0.375
# That takes three launches in a row. With half the records lost at random, about this share still are.
LEAST_IN_A_ROW = 0.15
# The ranks of one collective turn together, so at most this many count as separate observations.
INDEPENDENT_RANKS = 4
# Recent record counts lose this part of their weight in each window.
COUNT_FADING = 0.2
# Below this share of the records, a GPU's own time cannot be estimated.
LEAST_COVERAGE = 0.2
# Below these shares of whole collectives, gaps are filled in as losses, and then own time is only a guess.
WHOLE_WITHOUT_LOSS, WHOLE_WITH_LITTLE_LOSS = 0.98, 0.9
# Where records are lost, some member of a large group always lacks its latest. This share is not waited for.
NOT_WAITED_FOR = 0.25
# With fewer whole collectives than this, a fault could hide, and no job is called healthy.
WHOLE_FOR_HEALTHY = 0.7
# A GPU has stopped reporting after this many steps or windows, this many dumps, and no sooner than this.
SILENT_STEPS, SILENT_DUMPS, SILENT_US = 4, 2, 6_000_000

# Attribute

# The typical peer is a little below the median, so that it stays a healthy GPU when half are slow.
TYPICAL = 0.4
# Matching misses some waiting, so a GPU may cost this many times what it was seen to be waited for.
WAITED_FOR_MARGIN = 1.5
# A lighter pipeline stage has time to spare. Delay within it costs only while the pipeline fills and drains.
COST_WITHIN_SLACK = 0.25
# Waiting in a collective too small to be recorded passes for own time, so a stage's lower values tell.
STAGE_QUANTILE = 0.1
# A GPU that leads the others of its host by half of this is a culprit by itself, however late they all seem.
TRUSTED_SCORES = 3
# So is one whose lead within its host is this part of its lead across hosts, both as overlap inflates them.
INNER_PART = 0.5
# A lesser culprit costs nothing while a greater one lasts, and errors of measurement scale with the greater.
PART_OF_WORST = 0.5

# Cost

# The past is this many calm samples at most, and must have at least this many.
PAST_SAMPLES, LEAST_PAST_SAMPLES = 24, 3
# An evaluation's collectives count the steps for a while, so the pasts of this many counters are kept.
KEPT_PASTS = 2
# A sample joins the past once a whole span has shown no fault, or this many samples while there is no past.
FIRST_PAST_DELAY = 2
# A GPU with less own time than this, as in a benchmark of NCCL itself, has none that could be seen to grow.
LEAST_OWN_SHARE = 0.02
# When the work grows, one stage's may grow by this part more than a typical GPU's, and nobody is at fault.
UNEVEN_GROWTH = 0.25
# A sample holds a pause if it is longer than its steps by this share, and by more than a dump interval.
PAUSE_SHARE, PAUSE_US = 0.25, 1_100_000
# During a fault it must also be longer by this many times the past's scatter, which the fault scales up.
PAUSE_SWINGS = 6
# Longer samples are pauses only if they are at most this share of all. More are a part of every step.
MOST_PAUSES = 1 / 3
# The scatter of the past is taken over sums of up to this many samples, as many as the shortest span has.
SWING_SAMPLES = 4
# The lengthening of the steps is taken to be off by up to this many mean deviations: 1.6 standard errors.
ERROR_SWINGS = 2
# The estimate's weight when it is one and a half such errors from the lengthening, which still agrees.
AGREEING = 0.3
# A pipeline's bubble absorbs some delay, and waiting in Send and Recv may overlap. This much of it is sure.
SURE_IN_LANES = 0.5
# With more waiting than this, the peers may be queued behind collectives whose overlap no longer shows.
SATURATED = 0.35
# Gradient buckets that are queued so show three or four times the true delay. This much of it is sure.
SURE_IF_SATURATED = 0.25

# Decide

# The budget: chance alone may page a job once in this time.
FALSE_PAGE_EVERY_S = 30 * 86_400
# A sample is tested at each of these levels. The higher ones find a fault in a noisy job.
LEVEL_SCORES = (0.7, 1.4, 2.8, 5.6)
# The test expects a faulty GPU to be late in the first share of the samples, or else in the second.
FAULTY_SHARE, RARE_FAULT_SHARE = 0.7, 0.25
# GPUs that are late in this share of a suspect's late samples have its cause, and say nothing about chance.
TOGETHER_SHARE = 0.7
# Most jobs have no GPU that is late by turns, which counts like this much calm.
PRIOR_CALM = 3
# From this part of the threshold on, a GPU is suspected, and the present is not learnt as the job's past.
SUSPECTED = 1 / 3

# Classify

# Suspects are tried worst first, and only this many at each sample, which bounds the work in a huge job.
MOST_TRIED = 16
# A GPU that causes this share of the time lost to turns has a fault that comes and goes.
ALONE_SHARE = 0.9
# A cost that longer steps do not prove is often off by the whole paging score, so it must be this high.
UNPROVEN_SCORES = 1.5
# It must also be above zero by this many standard errors.
STEADY_ERRORS = 5
# Drift wanders slowly, so samples beyond this many do not make that error smaller.
STEADY_SAMPLES = 12
# A job's first samples are its warm-up while their steps are this many times as long as usual.
WARM_UP_RATIO = 1.1
# Hosts may drift if a suspect's lead over another GPU changes by this part and stays so, and surely by this.
WANDERING_PART, SURE_WANDERING_PART = 0.11, 0.2
# They also drift if that lead grew after the warm-up by this part, and by this many times its noise.
BUILT_UP_PART, BUILT_UP_ERRORS = 0.15, 4
# And if several peers have more than this part of its excess, without being tied with it.
BETWEEN_PART = 0.3
# Longer steps prove a fault only if a typical late sample shows this part of the lengthening.
LATE_SAMPLES_PART = 0.5
# Samples whose length was usually off by this share hold parts of steps. They prove nothing if that is more
# than this part of the lengthening.
PARTS_SWING, SWING_PART = 0.1, 0.75
# GPUs that are tied to each other by something unrecorded differ by no more than this factor.
TIED = 0.75
# Whole hosts that are tied so differ by no more than this part. Hosts with faults of their own differ more.
SAME_COST_PART = 0.1
# A sample whose steps take this many times as long as in the past holds a pause. Few faults are as grave.
PAUSE_SLOWDOWN = 4
# A host is slow if this share of its GPUs are.
WHOLE_HOST_SHARE = 0.75
# An incident stays open down to this score.
RESOLVED_SCORES = 0.5
# A fault that is back within this time has relapsed. A later one is news to whoever was paged.
LONGEST_LULL_US = 600_000_000
# The next lull of such a fault may be this many times as long as those before.
LULL_MARGIN = 1.5
# A fault lasts while the last sample shows this part of its score. Less is the noise of any sample.
LASTING_PART = 0.3
# Stages never match exactly, and among many GPUs one is always last by chance.
IMBALANCE_SCORES = 1.5
# While a GPU may cost this much, its job is not called healthy, even if the GPU cannot be named.
DOUBT_SCORES = 2
# Lateness is more than chance from this on, if it is also so many times the past's usual wait for a GPU.
FAINT_SCORES, UNUSUAL_LATENESS = 0.2, 4
# GPUs that compute by themselves differ by 0.1% of a step or more, so the last is waited for longer.
LINED_UP_SHARE = 0.0005
# Where the waiting could not be explained, or the GPU was late before, only this much lengthening is proof.
PROOF_IN_DOUBT_SCORES = 1.5
# For a GPU with gaps in its records, only this much lengthening proves a fault.
PROOF_WITH_GAPS_SCORES = 2
# A past of fewer samples than this may hold only parts of steps, so against that it takes this much.
SURE_PAST_SAMPLES, PROOF_IN_SHORT_PAST_SCORES = 8, 4
# With fewer of the records than this, a culprit's own may be the missing ones, and only its host is named.
COVERAGE_TO_NAME_GPU = 0.4
# Turns and pauses are judged over at least this many samples.
IMBALANCE_SAMPLES = 10
# The backward pass's part of a stage's work.
BACKWARD_SHARE = 2 / 3
# Pipeline stages run in lock step, so their steps differ by no more than the error of measuring them.
LOCK_STEP_RATIO = 1.25
# A pipeline's step holds several microbatches. A collective that runs more often does not end such steps.
SHORTEST_PIPELINE_STEP_US = 50_000

# Links

# Smaller messages measure latency more than bandwidth. This counts the whole buffer of all ranks.
LEAST_TRANSFER_BYTES = 1 << 20
# Only a transfer this near its expected bandwidth shows that its GPUs' links are good.
HEALTHY_TRANSFER_RATIO = 0.875
# A link at half speed is a hardware fault even if the job loses little, so this part of the paging score is
# enough to report it.
LINK_COST_PART = 0.4
# With this share of the groups between hosts slow, the fabric is a likelier cause than so many bad links.
FABRIC_SHARE = 0.75
# Windows of each path that are kept. --page-after-steps allows no longer span.
KEPT_TRANSFER_WINDOWS = 16
# A path's past is a mean over up to this many good windows, so it follows only a very gradual change.
TRANSFER_PAST_WINDOWS = 200
# A size that is used less than this part as often as the op's commonest one gets no past.
RARE_SIZE_PART = 0.25
# The median of this many windows ignores one that was mistimed or congested.
TRANSFER_MEDIAN_WINDOWS = 3
# A path that has not been used for this many steps or windows belongs to an earlier phase of the job.
PATH_IDLE_SAMPLES = 4
# A GPU whose score is this share of the steps' lengthening explains why lanes seem slow.
LATENESS_EXPLAINS_SHARE = 0.75
MOST_LISTED_TRANSFERS = 8
# `diagnose` rates no fewer transfers than this against a baseline, as they may all be warm-up.
LEAST_RATED_TRANSFERS = 5
