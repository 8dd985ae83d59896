# PIPELINE DEFINITION
# Name: check-settings
# Description: Refuse wrong or contradictory settings before any download, and claim the output folder.
# Inputs:
#    activation_checkpointing: str [Default: 'auto']
#    adam_beta1: float [Default: 0.9]
#    adam_beta2: float [Default: 0.999]
#    adam_epsilon: float [Default: 1e-08]
#    algorithm: str [Default: 'tpe']
#    annotations: str [Default: '']
#    backend: str [Default: 'auto']
#    batch_size: int [Default: -1.0]
#    benchmarks: str [Default: '']
#    beta: str [Default: 'auto']
#    ca_bundle: str [Default: '']
#    chat_template: str [Default: 'model']
#    checkpoint_steps: str [Default: 'auto']
#    compare_published: bool [Default: True]
#    compile: bool [Default: True]
#    confidence: float [Default: 0.95]
#    cpu: str [Default: '']
#    cpu_offload: str [Default: 'auto']
#    dataset: str
#    dataset_split: str [Default: 'train']
#    dataset_subset: str [Default: '']
#    deadline_hours: float [Default: 72.0]
#    device_memory: str [Default: 'auto']
#    dtype: str [Default: 'auto']
#    encoding: str [Default: '']
#    env: str [Default: '']
#    epochs: int [Default: 3.0]
#    eval_dataset: str [Default: '']
#    eval_fraction: float [Default: 0.05]
#    eval_split: str [Default: '']
#    eval_steps: str [Default: 'auto']
#    eval_subset: str [Default: '']
#    export: str [Default: 'both']
#    extra_columns: str [Default: '']
#    extra_metrics: str [Default: '']
#    extra_resources: str [Default: '']
#    fs_group: str [Default: 'auto']
#    gate_metric: str [Default: 'auto']
#    generate_samples: int [Default: -1.0]
#    generate_tokens: int [Default: 100000.0]
#    gguf: str [Default: 'none']
#    good_label: str [Default: '']
#    gpu_resource: str [Default: 'nvidia.com/gpu']
#    gpus_per_node: str [Default: 'auto']
#    grader: str [Default: '']
#    grader_seconds: float [Default: 60.0]
#    group_size: int [Default: 8.0]
#    guard_dataset: str [Default: '']
#    header: str [Default: 'auto']
#    hf_secret: str [Default: 'kfp-finetune-hf']
#    image: str [Default: '']
#    image_pull_secrets: str [Default: '']
#    init_adapter: str [Default: '']
#    job_kind: str [Default: 'auto']
#    keep_versions: int [Default: 5.0]
#    labels: str [Default: '']
#    launcher: str [Default: 'torchrun']
#    learning_rate: str [Default: 'auto']
#    lora_alpha: str [Default: 'auto']
#    lora_dropout: float [Default: 0.0]
#    lora_rank: int [Default: 16.0]
#    lora_targets: str [Default: 'all']
#    lr_schedule: str [Default: 'cosine']
#    max_failed_trials: int [Default: 3.0]
#    max_forgetting: float [Default: 0.05]
#    max_grad_norm: float [Default: 1.0]
#    max_length: str [Default: 'auto']
#    max_new_tokens: str [Default: 'auto']
#    max_restarts: int [Default: 3.0]
#    max_steps: str [Default: 'auto']
#    max_steps_per_epoch: str [Default: 'auto']
#    max_trials: int [Default: 10.0]
#    memory: str [Default: '']
#    method: str [Default: 'lora']
#    micro_batch_tokens: str [Default: 'auto']
#    min_delta: float [Default: 0.0]
#    min_improvement: float [Default: 0.0]
#    mix: str [Default: '']
#    mlflow_experiment: str [Default: 'kfp-finetune']
#    mlflow_secret: str [Default: 'kfp-finetune-mlflow']
#    mlflow_uri: str [Default: '']
#    model: str
#    model_cache: str [Default: '']
#    momentum: float [Default: 0.0]
#    name: str [Default: '']
#    node_selector: str [Default: '']
#    notify: str [Default: '']
#    num_nodes: int [Default: 1.0]
#    objective: str [Default: 'loss']
#    on_bad_row: str [Default: 'fail']
#    optimizer: str [Default: 'adamw']
#    orphan_minutes: float [Default: 10.0]
#    output: str [Default: '']
#    parallel_trials: int [Default: 1.0]
#    parallelism: str [Default: 'auto']
#    patience: int [Default: 3.0]
#    pod_patch: str [Default: '']
#    priority_class: str [Default: '']
#    procs_per_node: str [Default: 'auto']
#    prompt_column: str [Default: '']
#    prompt_template: str [Default: '']
#    publish: bool [Default: True]
#    publish_public: bool [Default: False]
#    publish_secret: str [Default: 'kfp-finetune-publish']
#    publish_to: str [Default: '']
#    pvc_name: str [Default: 'kfp-finetune']
#    queue: str [Default: '']
#    registry: str [Default: '']
#    require: str [Default: '']
#    response_column: str [Default: '']
#    response_template: str [Default: '']
#    retrain: bool [Default: True]
#    router_aux_loss_coef: str [Default: 'auto']
#    row_system_prompt: str [Default: 'keep']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    s3_secret: str [Default: 'kfp-finetune-s3']
#    search: str [Default: '']
#    search_engine: str [Default: 'auto']
#    seed: int [Default: 0.0]
#    serve_account: str [Default: '']
#    serve_args: str [Default: '']
#    serve_as: str [Default: '']
#    serve_cpu: str [Default: '']
#    serve_gpus: int [Default: 1.0]
#    serve_memory: str [Default: '24Gi']
#    serve_minutes: float [Default: 30.0]
#    service_account: str [Default: '']
#    sft_weight: float [Default: 0.0]
#    shard_count: int [Default: 1.0]
#    share_rows: bool [Default: False]
#    sheet: str [Default: '']
#    shm_size: str [Default: '8Gi']
#    special_tokens: str [Default: 'text']
#    stall_minutes: float [Default: 30.0]
#    start_minutes: float [Default: 60.0]
#    step_env: str [Default: '']
#    step_labels: str [Default: '']
#    step_memory: str [Default: '1Gi']
#    step_node_selector: str [Default: '']
#    step_retry_policy: str [Default: 'auto']
#    step_tolerations: str [Default: '']
#    stop_metric: str [Default: 'loss']
#    stop_seconds: int [Default: 120.0]
#    stop_trials: bool [Default: True]
#    system_prompt: str [Default: '']
#    teacher: str [Default: '']
#    teacher_top_k: int [Default: 64.0]
#    temperature: float [Default: 1.0]
#    template_args: str [Default: '']
#    text_column: str [Default: '']
#    text_unit: str [Default: 'auto']
#    tolerations: str [Default: '']
#    train_on_input: bool [Default: False]
#    trainer_args: str [Default: '']
#    trainer_image: str [Default: '']
#    trainer_python: str [Default: '']
#    trainer_script: str [Default: '']
#    training_objective: str [Default: 'auto']
#    training_runtime: str [Default: 'kfp-finetune']
#    trial_steps: str [Default: 'auto']
#    trust_remote_code: bool [Default: False]
#    warmup_steps: str [Default: 'auto']
#    weight_decay: float [Default: 0.0]
# Outputs:
#    name: str
#    output: str
#    run_settings: str
components:
  comp-check-settings:
    executorLabel: exec-check-settings
    inputDefinitions:
      parameters:
        activation_checkpointing:
          defaultValue: auto
          description: 'Run each layer twice in place of keeping its activations:
            true or false. auto: if they would not fit.'
          isOptional: true
          parameterType: STRING
        adam_beta1:
          defaultValue: 0.9
          description: Memory of AdamW's mean.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        adam_beta2:
          defaultValue: 0.999
          description: Memory of its variance.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        adam_epsilon:
          defaultValue: 1.0e-08
          description: Added to its denominator.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        algorithm:
          defaultValue: tpe
          description: 'How the next trial''s values are chosen. One of: random, grid,
            tpe, cmaes, bayesian.'
          isOptional: true
          parameterType: STRING
        annotations:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        backend:
          defaultValue: auto
          description: 'What builds the network. auto: torchtune if it can do so exactly.
            nemo, torchtune_recipe and script train in place of our loop; all else
            then runs as under auto. One of: auto, torchtune, transformers, nemo,
            torchtune_recipe, script.'
          isOptional: true
          parameterType: STRING
        batch_size:
          defaultValue: -1.0
          description: 'Rows per optimiser step, over all processes. auto or -1: 8,
            or one for each GPU if there are more.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        benchmarks:
          defaultValue: ''
          description: 'lm-eval tasks to run on both models: names, or task YAML files
            or folders. Each figure is reported as TASK/METRIC. It needs the extra
            benchmarks.'
          isOptional: true
          parameterType: STRING
        beta:
          defaultValue: auto
          description: 'A higher value keeps the model closer to where it started;
            under orpo, it is the weight of the preference. auto: 2 for simpo, and
            otherwise 0.1.'
          isOptional: true
          parameterType: STRING
        ca_bundle:
          defaultValue: ''
          description: A ConfigMap whose key ca-bundle.crt holds all the certificates
            that steps and jobs are to trust.
          isOptional: true
          parameterType: STRING
        chat_template:
          defaultValue: model
          description: 'The model''s own template, or ours, which can write tools
            and system messages. One of: model, default.'
          isOptional: true
          parameterType: STRING
        checkpoint_steps:
          defaultValue: auto
          description: 'Optimiser steps between checkpoints; one also follows every
            evaluation. auto: every 10 minutes.'
          isOptional: true
          parameterType: STRING
        compare_published:
          defaultValue: true
          description: 'Replace a model only by one that is shown to be better: true
            or false.'
          isOptional: true
          parameterType: BOOLEAN
        compile:
          defaultValue: true
          description: 'On a GPU, use FlexAttention and torch.compile if they pass
            a check at the start: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        confidence:
          defaultValue: 0.95
          description: 'How sure it must be that a model is better or worse: 0.5 to
            0.999. 0: compare the bare figures.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        cpu:
          defaultValue: ''
          description: CPUs that each pod requests, such as 8 or 500m.
          isOptional: true
          parameterType: STRING
        cpu_offload:
          defaultValue: auto
          description: 'Keep the weights and the optimiser in main memory, under fsdp:
            true or false. auto: if their shards would not fit the GPUs.'
          isOptional: true
          parameterType: STRING
        dataset:
          description: 'The rows to learn from, as CSV, JSON, Parquet, xlsx or text:
            s3://bucket/key, hf://org/name[@revision], pvc://claim/path, a file, a
            folder or a glob.'
          parameterType: STRING
        dataset_split:
          defaultValue: train
          description: The split of an hf:// dataset to learn from.
          isOptional: true
          parameterType: STRING
        dataset_subset:
          defaultValue: ''
          description: The subset (configuration) of an hf:// dataset that has several.
          isOptional: true
          parameterType: STRING
        deadline_hours:
          defaultValue: 72.0
          description: End the job after this long. The next run resumes it.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        device_memory:
          defaultValue: auto
          description: 'GB of memory for each process: its GPU''s, or its share of
            the machine''s. auto: as found, which on a cluster is only once the job
            has its GPUs.'
          isOptional: true
          parameterType: STRING
        dtype:
          defaultValue: auto
          description: 'Precision of the computation and the export. auto: bf16 on
            a GPU that has it, fp16 on an older GPU, and fp32 on a CPU. One of: auto,
            bf16, fp16, fp32.'
          isOptional: true
          parameterType: STRING
        encoding:
          defaultValue: ''
          description: 'The encoding of text files, such as cp1250. Empty: detect
            it.'
          isOptional: true
          parameterType: STRING
        env:
          defaultValue: ''
          description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
            with commas between, or as JSON.
          isOptional: true
          parameterType: STRING
        epochs:
          defaultValue: 3.0
          description: Passes over the training rows.
          isOptional: true
          parameterType: NUMBER_INTEGER
        eval_dataset:
          defaultValue: ''
          description: 'Separate rows to evaluate on. Empty: hold out part of the
            dataset.'
          isOptional: true
          parameterType: STRING
        eval_fraction:
          defaultValue: 0.05
          description: Share of the rows held out when there is no separate evaluation
            set.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        eval_split:
          defaultValue: ''
          description: The split to evaluate on, of an hf:// eval_dataset or else
            of the dataset.
          isOptional: true
          parameterType: STRING
        eval_steps:
          defaultValue: auto
          description: 'Optimiser steps between evaluations. auto: 4 to 20 evaluations
            in the run.'
          isOptional: true
          parameterType: STRING
        eval_subset:
          defaultValue: ''
          description: The subset to evaluate on, where it is not dataset_subset.
          isOptional: true
          parameterType: STRING
        export:
          defaultValue: both
          description: 'Write the merged model, the adapter, or all the method has.
            One of: both, merged, adapter.'
          isOptional: true
          parameterType: STRING
        extra_columns:
          defaultValue: ''
          description: Columns in other roles, as system=persona,reasoning=notes.
            The roles are system, context, history, tools, reasoning, feedback, rejected
            and media. feedback= means none.
          isOptional: true
          parameterType: STRING
        extra_metrics:
          defaultValue: ''
          description: 'Metrics to report for the run and its trials, beside those
            that fit the references: loss, exact_match, contains, number, accuracy,
            json_valid, json_fields, tool_call, tool_name, chrf, rouge_l, macro_f1,
            preference_accuracy, teacher_kl, or module:function (min:module:function
            if lower is better).'
          isOptional: true
          parameterType: STRING
        extra_resources:
          defaultValue: ''
          description: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value
            with commas between, or as JSON.
          isOptional: true
          parameterType: STRING
        fs_group:
          defaultValue: auto
          description: 'The group that owns the volume. auto: as in the step.'
          isOptional: true
          parameterType: STRING
        gate_metric:
          defaultValue: auto
          description: 'What that comparison is by: a metric as in extra_metrics,
            or reward. auto: loss, or the objective''s own, which is preference_accuracy,
            teacher_kl or reward.'
          isOptional: true
          parameterType: STRING
        generate_samples:
          defaultValue: -1.0
          description: 'Held-out rows of which both models answer every assistant
            turn. 0: none. auto or -1: all, as far as generate_tokens allows.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        generate_tokens:
          defaultValue: 100000.0
          description: The budget of generate_samples=auto, in tokens of the references.
            A turn counts as at least 32.
          isOptional: true
          parameterType: NUMBER_INTEGER
        gguf:
          defaultValue: none
          description: 'Also export the model for llama.cpp and Ollama, in this type.
            It needs the extra gguf, and the types with a k need llama-quantize. One
            of: none, f16, bf16, q8_0, q6_k, q5_k_m, q5_k_s, q4_k_m, q4_k_s, q3_k_m,
            q2_k.'
          isOptional: true
          parameterType: STRING
        good_label:
          defaultValue: ''
          description: 'The value of the feedback column that marks a good answer.
            Any other marks a bad one. Empty: recognise the usual words, such as true
            and false.'
          isOptional: true
          parameterType: STRING
        gpu_resource:
          defaultValue: nvidia.com/gpu
          description: The resource name of a GPU.
          isOptional: true
          parameterType: STRING
        gpus_per_node:
          defaultValue: auto
          description: 'GPUs for each pod. auto: none on a cluster; elsewhere, those
            that are found.'
          isOptional: true
          parameterType: STRING
        grader:
          defaultValue: ''
          description: 'Scores each answer, and is reported as reward, which grpo
            maximises: a built-in metric of one answer, or module:function, called
            with prompt, answer, reference and row.'
          isOptional: true
          parameterType: STRING
        grader_seconds:
          defaultValue: 60.0
          description: Under grpo, the time after which a call of the grader counts
            as failed.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        group_size:
          defaultValue: 8.0
          description: Answers that grpo samples for each prompt.
          isOptional: true
          parameterType: NUMBER_INTEGER
        guard_dataset:
          defaultValue: ''
          description: Rows of other skills, which the model must not forget.
          isOptional: true
          parameterType: STRING
        header:
          defaultValue: auto
          description: 'Whether a table has a header: true or false. Without one,
            its columns are 1, 2 and so on.'
          isOptional: true
          parameterType: STRING
        hf_secret:
          defaultValue: kfp-finetune-hf
          description: Name of the Secret with the key HF_TOKEN. It need not exist.
          isOptional: true
          parameterType: STRING
        image:
          defaultValue: ''
          description: 'The job''s image. Empty: that of the step itself.'
          isOptional: true
          parameterType: STRING
        image_pull_secrets:
          defaultValue: ''
          description: 'Secrets to pull the image with. Empty: those of the step.'
          isOptional: true
          parameterType: STRING
        init_adapter:
          defaultValue: ''
          description: 'A PEFT adapter to continue from, at any model location. It
            keeps its shape; under method=full it is merged in first. published: that
            of the name''s current version, if there is one.'
          isOptional: true
          parameterType: STRING
        job_kind:
          defaultValue: auto
          description: 'What runs the processes. job is an Indexed Job, which needs
            no operator; local is the step''s own pod or machine. auto: the first
            that the cluster can run. One of: auto, trainjob, pytorchjob, mpijob,
            job, local.'
          isOptional: true
          parameterType: STRING
        keep_versions:
          defaultValue: 5.0
          description: 'Newest versions to keep, beside the current and the served
            ones. 0: delete nothing from the store.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        labels:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        launcher:
          defaultValue: torchrun
          description: 'What starts the processes. The training is the same. One of:
            torchrun, accelerate, mpirun, deepspeed.'
          isOptional: true
          parameterType: STRING
        learning_rate:
          defaultValue: auto
          description: 'Peak learning rate. auto: 2e-4 for an adapter and 2e-5 for
            full, or less where the objective needs that.'
          isOptional: true
          parameterType: STRING
        lora_alpha:
          defaultValue: auto
          description: 'The adapter is scaled by lora_alpha / lora_rank. auto: twice
            the rank.'
          isOptional: true
          parameterType: STRING
        lora_dropout:
          defaultValue: 0.0
          description: Dropout on the adapter's input.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        lora_rank:
          defaultValue: 16.0
          description: Rank of the adapter.
          isOptional: true
          parameterType: NUMBER_INTEGER
        lora_targets:
          defaultValue: all
          description: 'Linear layers to adapt: all, or names such as q_proj,v_proj.
            A mixture''s experts are adapted only if named, as in all,experts.'
          isOptional: true
          parameterType: STRING
        lr_schedule:
          defaultValue: cosine
          description: 'How the learning rate falls after its warm-up. One of: cosine,
            linear, constant.'
          isOptional: true
          parameterType: STRING
        max_failed_trials:
          defaultValue: 3.0
          description: Trials that may fail, as by diverging, before the search does.
          isOptional: true
          parameterType: NUMBER_INTEGER
        max_forgetting:
          defaultValue: 0.05
          description: Relative rise in loss on guard_dataset, over the base's, that
            is tolerated.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        max_grad_norm:
          defaultValue: 1.0
          description: 'Gradients are clipped to this norm. 0: never.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        max_length:
          defaultValue: auto
          description: 'Most tokens in a row. auto: the longest row, up to the model''s
            context.'
          isOptional: true
          parameterType: STRING
        max_new_tokens:
          defaultValue: auto
          description: 'Most tokens in a generated answer. auto: a quarter more than
            the longest reference, and at least 32, or 256 for grpo.'
          isOptional: true
          parameterType: STRING
        max_restarts:
          defaultValue: 3.0
          description: Restarts after a lost pod or a stall. Never after bad input.
          isOptional: true
          parameterType: NUMBER_INTEGER
        max_steps:
          defaultValue: auto
          description: 'Optimiser steps, over as many epochs as they take. auto: epochs
            decides.'
          isOptional: true
          parameterType: STRING
        max_steps_per_epoch:
          defaultValue: auto
          description: 'Where epochs decides, count an epoch as at most this many
            optimiser steps. auto: as many as its rows need.'
          isOptional: true
          parameterType: STRING
        max_trials:
          defaultValue: 10.0
          description: Trials in all.
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          defaultValue: ''
          description: Memory of each pod, such as 64Gi.
          isOptional: true
          parameterType: STRING
        method:
          defaultValue: lora
          description: 'Train a small LoRA or DoRA adapter, the same over 4-bit weights
            (q), or every weight. One of: lora, qlora, dora, qdora, full.'
          isOptional: true
          parameterType: STRING
        micro_batch_tokens:
          defaultValue: auto
          description: 'Most tokens computed at once. Lower it to save memory; results
            stay the same. auto: as many as fit.'
          isOptional: true
          parameterType: STRING
        min_delta:
          defaultValue: 0.0
          description: The gain in stop_metric that counts as progress.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        min_improvement:
          defaultValue: 0.0
          description: 'Relative gain in held-out loss, or in the objective''s own
            metric, below which the run is rejected (0.05 is 5 percent). 0: the model
            must only not be worse than its base.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        mix:
          defaultValue: ''
          description: 'More datasets to train on, each with its own columns and a
            weight: dataset=chat.jsonl,weight=0.2, or a list of such mappings in JSON
            or YAML.'
          isOptional: true
          parameterType: STRING
        mlflow_experiment:
          defaultValue: kfp-finetune
          description: The experiment there.
          isOptional: true
          parameterType: STRING
        mlflow_secret:
          defaultValue: kfp-finetune-mlflow
          description: On a cluster, the Secret with MLFLOW_TRACKING_TOKEN, or with
            MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD. It need not exist.
          isOptional: true
          parameterType: STRING
        mlflow_uri:
          defaultValue: ''
          description: 'An MLflow server for the metrics. Empty: MLFLOW_TRACKING_URI.'
          isOptional: true
          parameterType: STRING
        model:
          description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
            pvc://claim/path, published:NAME[@vN] or a folder.'
          parameterType: STRING
        model_cache:
          defaultValue: ''
          description: A claim with models that several teams share. They are read
            in place.
          isOptional: true
          parameterType: STRING
        momentum:
          defaultValue: 0.0
          description: Momentum of SGD.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        name:
          defaultValue: ''
          description: 'The name that the model is published under, and whose current
            version it is compared with. Empty: one made of the model, the dataset,
            and any subset, split, sheet and columns that are named.'
          isOptional: true
          parameterType: STRING
        node_selector:
          defaultValue: ''
          description: Labels that a node must have. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        notify:
          defaultValue: ''
          description: 'Post each run''s outcome to a webhook. This names what holds
            its URL: on a cluster a Secret with the key url, elsewhere an environment
            variable.'
          isOptional: true
          parameterType: STRING
        num_nodes:
          defaultValue: 1.0
          description: Pods that train together.
          isOptional: true
          parameterType: NUMBER_INTEGER
        objective:
          defaultValue: loss
          description: 'What decides: loss, exact_match, contains, number, accuracy,
            json_valid, json_fields, tool_call, tool_name, chrf, rouge_l, macro_f1,
            preference_accuracy, teacher_kl, or module:function (min:module:function
            if lower is better).'
          isOptional: true
          parameterType: STRING
        on_bad_row:
          defaultValue: fail
          description: 'Stop at an unusable row, or drop and count it. One of: fail,
            skip.'
          isOptional: true
          parameterType: STRING
        optimizer:
          defaultValue: adamw
          description: 'The update rule. One of: adamw, sgd.'
          isOptional: true
          parameterType: STRING
        orphan_minutes:
          defaultValue: 10.0
          description: A job that no step has followed for so long saves and stops
            by itself.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        output:
          defaultValue: ''
          description: 'The folder, pvc://claim/path or s3://bucket/prefix that receives
            the model and the report. Empty: a folder in the store, called as the
            run''s name is.'
          isOptional: true
          parameterType: STRING
        parallel_trials:
          defaultValue: 1.0
          description: Trials at once, each with a job's full resources.
          isOptional: true
          parameterType: NUMBER_INTEGER
        parallelism:
          defaultValue: auto
          description: 'ddp gives every process the whole model, hsdp every node,
            and fsdp shards it over all processes. auto: the first of these that fits.
            One of: auto, ddp, hsdp, fsdp.'
          isOptional: true
          parameterType: STRING
        patience:
          defaultValue: 3.0
          description: 'Stop after this many evaluations without progress. 0: never
            stop early.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        pod_patch:
          defaultValue: ''
          description: JSON or YAML merged into the pod template, for anything else.
            List items merge by name; the container is named node.
          isOptional: true
          parameterType: STRING
        priority_class:
          defaultValue: ''
          description: The pods' PriorityClass.
          isOptional: true
          parameterType: STRING
        procs_per_node:
          defaultValue: auto
          description: 'Processes in each pod. auto: one a GPU, or one.'
          isOptional: true
          parameterType: STRING
        prompt_column:
          defaultValue: ''
          description: 'The column with the user''s message. Empty: recognise the
            usual names.'
          isOptional: true
          parameterType: STRING
        prompt_template:
          defaultValue: ''
          description: 'In place of prompt_column, text with columns in braces: {title}:
            {body}. alpaca: the instruction and the input under Alpaca''s preamble.'
          isOptional: true
          parameterType: STRING
        publish:
          defaultValue: true
          description: 'Make an accepted model the current version: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        publish_public:
          defaultValue: false
          description: 'Make a new Hub repository public, and allow one that is: true
            or false.'
          isOptional: true
          parameterType: BOOLEAN
        publish_secret:
          defaultValue: kfp-finetune-publish
          description: Name of the Secret with the keys OCI_USERNAME and OCI_PASSWORD,
            or MODEL_REGISTRY_TOKEN. It need not exist.
          isOptional: true
          parameterType: STRING
        publish_to:
          defaultValue: ''
          description: Also copy each version to s3://bucket/prefix, hf://org/name
            or oci://registry/repository.
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        queue:
          defaultValue: ''
          description: A Kueue LocalQueue, which admits all the pods together.
          isOptional: true
          parameterType: STRING
        registry:
          defaultValue: ''
          description: The URL of a Kubeflow Model Registry, to register each version
            in.
          isOptional: true
          parameterType: STRING
        require:
          defaultValue: ''
          description: Floors that the model must meet on the held-out rows, such
            as macro_f1>=0.9,json_valid>=1,f1[fraud]>=0.8,loss<0.5, or on benchmarks,
            such as arc_easy/acc>=0.5.
          isOptional: true
          parameterType: STRING
        response_column:
          defaultValue: ''
          description: The column with the answer to learn, or the chosen one. Goes
            with prompt_column.
          isOptional: true
          parameterType: STRING
        response_template:
          defaultValue: ''
          description: In place of response_column, text with columns in braces.
          isOptional: true
          parameterType: STRING
        retrain:
          defaultValue: true
          description: 'After trials of trial_steps, train anew with the best settings,
            in full: true or false. false exports the short trial.'
          isOptional: true
          parameterType: BOOLEAN
        router_aux_loss_coef:
          defaultValue: auto
          description: 'Weight of a mixture''s load-balancing loss. auto: that of
            the model''s config if it sets output_router_logits, and otherwise 0.'
          isOptional: true
          parameterType: STRING
        row_system_prompt:
          defaultValue: keep
          description: 'Keep a row''s own system messages, or drop them, so that system_prompt
            replaces them. One of: keep, drop.'
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
        s3_secret:
          defaultValue: kfp-finetune-s3
          description: Name of the Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
            It need not exist.
          isOptional: true
          parameterType: STRING
        search:
          defaultValue: ''
          description: The settings to vary, as name=values with commas between, or
            as JSON. Values are log(low,high), uniform(low,high), int(low,high), or
            values with commas between.
          isOptional: true
          parameterType: STRING
        search_engine:
          defaultValue: auto
          description: 'What runs the search. auto: Katib, where it can. One of: auto,
            katib, optuna.'
          isOptional: true
          parameterType: STRING
        seed:
          defaultValue: 0.0
          description: Seed of the row order and the adapter's start.
          isOptional: true
          parameterType: NUMBER_INTEGER
        serve_account:
          defaultValue: ''
          description: Its ServiceAccount, which for a bucket holds the credentials.
          isOptional: true
          parameterType: STRING
        serve_args:
          defaultValue: ''
          description: 'Arguments for the model server, as in a shell: ''--max_model_len=32768
            --dtype=bfloat16''. Empty: what the service has, at first a context that
            fits the rows.'
          isOptional: true
          parameterType: STRING
        serve_as:
          defaultValue: ''
          description: A KServe InferenceService to point at the current version.
          isOptional: true
          parameterType: STRING
        serve_cpu:
          defaultValue: ''
          description: 'CPUs of each replica, as its request and its limit, such as
            8 or 500m. Empty: what the service has, at first its runtime''s, which
            is 1 in KServe''s own.'
          isOptional: true
          parameterType: STRING
        serve_gpus:
          defaultValue: 1.0
          description: GPUs of each replica (nvidia.com/gpu).
          isOptional: true
          parameterType: NUMBER_INTEGER
        serve_memory:
          defaultValue: 24Gi
          description: Memory of each replica.
          isOptional: true
          parameterType: STRING
        serve_minutes:
          defaultValue: 30.0
          description: 'Time to wait for it to be ready. 0: do not wait.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        service_account:
          defaultValue: ''
          description: 'The pods'' ServiceAccount. It needs no rights in Kubernetes.
            Empty: the step''s, without its token, if only its role reaches the store''s
            bucket.'
          isOptional: true
          parameterType: STRING
        sft_weight:
          defaultValue: 0.0
          description: Weight of the supervised loss on the chosen answers, which
            is added to that of a preference objective or of distill.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        shard_count:
          defaultValue: 1.0
          description: Steps that tokenise the data side by side. Each uses all of
            its cores.
          isOptional: true
          parameterType: NUMBER_INTEGER
        share_rows:
          defaultValue: false
          description: 'Quote rows, answers and the system prompt in the report that
            KFP''s UI shows to all who can see the run: true or false. The report
            in the output always has them.'
          isOptional: true
          parameterType: BOOLEAN
        sheet:
          defaultValue: ''
          description: The sheet of an xlsx file that has several.
          isOptional: true
          parameterType: STRING
        shm_size:
          defaultValue: 8Gi
          description: Size of /dev/shm, through which a node's GPUs talk.
          isOptional: true
          parameterType: STRING
        special_tokens:
          defaultValue: text
          description: 'Whether a special token that a row spells out, such as <|im_end|>,
            stays text or becomes that token. One of: text, control.'
          isOptional: true
          parameterType: STRING
        stall_minutes:
          defaultValue: 30.0
          description: Restart a job, or fail a step, whose work makes no progress
            for so long.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        start_minutes:
          defaultValue: 60.0
          description: Give up on pods that have not started by then, apart from time
            in a queue.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        step_env:
          defaultValue: ''
          description: Environment variables, such as HF_ENDPOINT or HTTPS_PROXY.
            As name=value with commas between, or as JSON.
          isOptional: true
          parameterType: STRING
        step_labels:
          defaultValue: ''
          description: The pods' labels. As name=value with commas between, or as
            JSON.
          isOptional: true
          parameterType: STRING
        step_memory:
          defaultValue: 1Gi
          description: Memory that each pod requests.
          isOptional: true
          parameterType: STRING
        step_node_selector:
          defaultValue: ''
          description: Labels that a node must have. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        step_retry_policy:
          defaultValue: auto
          description: 'Which endings of a step''s pod Argo retries. auto: as the
            server is set up. KFP 2.17 and earlier refuse a pipeline with any other
            value. One of: auto, Always, OnFailure, OnError.'
          isOptional: true
          parameterType: STRING
        step_tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
          isOptional: true
          parameterType: STRING
        stop_metric:
          defaultValue: loss
          description: 'What chooses the best checkpoint and counts as progress: loss,
            a metric as in extra_metrics, or reward. Most metrics generate answers
            at every evaluation.'
          isOptional: true
          parameterType: STRING
        stop_seconds:
          defaultValue: 120.0
          description: Time that a job gets to save before it is killed.
          isOptional: true
          parameterType: NUMBER_INTEGER
        stop_trials:
          defaultValue: true
          description: 'Stop a trial whose held-out loss is behind the median: true
            or false.'
          isOptional: true
          parameterType: BOOLEAN
        system_prompt:
          defaultValue: ''
          description: A system message for every conversation, put before a row's
            own.
          isOptional: true
          parameterType: STRING
        teacher:
          defaultValue: ''
          description: The model that distill learns from, at any model location.
            It needs the same tokenizer as model.
          isOptional: true
          parameterType: STRING
        teacher_top_k:
          defaultValue: 64.0
          description: How many of the teacher's likeliest tokens are stored for each
            learned token. All others count as one.
          isOptional: true
          parameterType: NUMBER_INTEGER
        temperature:
          defaultValue: 1.0
          description: Temperature at which grpo samples them.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        template_args:
          defaultValue: ''
          description: Variables for the chat template, as JSON, YAML or enable_thinking=false.
            A server must pass the same ones.
          isOptional: true
          parameterType: STRING
        text_column:
          defaultValue: ''
          description: A column to learn whole as plain text, where there are others.
          isOptional: true
          parameterType: STRING
        text_unit:
          defaultValue: auto
          description: 'What makes a row of a plain text file. auto: paragraphs if
            it has any, and they are not very long. One of: auto, paragraph, line,
            file.'
          isOptional: true
          parameterType: STRING
        tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
          isOptional: true
          parameterType: STRING
        train_on_input:
          defaultValue: false
          description: Learn every token of a conversation, and not only its answers.
          isOptional: true
          parameterType: BOOLEAN
        trainer_args:
          defaultValue: ''
          description: The script's arguments, or key=value overrides of NeMo's or
            torchtune's config, with spaces between.
          isOptional: true
          parameterType: STRING
        trainer_image:
          defaultValue: ''
          description: 'The image of the trainer''s job. All other jobs keep image.
            Empty: image.'
          isOptional: true
          parameterType: STRING
        trainer_python:
          defaultValue: ''
          description: 'The trainer''s Python, such as that of another virtual environment.
            Empty: ours, or on a cluster the image''s python3.'
          isOptional: true
          parameterType: STRING
        trainer_script:
          defaultValue: ''
          description: 'The Python file that trains under backend=script: a path,
            or pvc://claim/train.py.'
          isOptional: true
          parameterType: STRING
        training_objective:
          defaultValue: auto
          description: 'What to learn from: answers (sft), pairs of a chosen and a
            rejected answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher
            (distill) or a grader (grpo). auto: dpo for rows that have only a pair,
            and otherwise sft. One of: auto, sft, dpo, ipo, orpo, simpo, kto, distill,
            grpo.'
          isOptional: true
          parameterType: STRING
        training_runtime:
          defaultValue: kfp-finetune
          description: The TrainingRuntime of a TrainJob.
          isOptional: true
          parameterType: STRING
        trial_steps:
          defaultValue: auto
          description: 'Optimiser steps of a trial. auto: those of a whole run.'
          isOptional: true
          parameterType: STRING
        trust_remote_code:
          defaultValue: false
          description: 'Run the Python code that comes with the model: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        warmup_steps:
          defaultValue: auto
          description: 'Steps in which the rate rises. auto: 5 percent of all.'
          isOptional: true
          parameterType: STRING
        weight_decay:
          defaultValue: 0.0
          description: Decay of the trained matrices; not of norms and biases.
          isOptional: true
          parameterType: NUMBER_DOUBLE
    outputDefinitions:
      parameters:
        name:
          description: The name that versions are published under, worked out if it
            was not given.
          parameterType: STRING
        output:
          description: The folder that will receive the result.
          parameterType: STRING
        run_settings:
          description: All the settings as JSON, for the input of that name of any
            later step.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-check-settings:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - check_settings
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import check_settings

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: check-settings
root:
  dag:
    outputs:
      parameters:
        name:
          valueFromParameter:
            outputParameterKey: name
            producerSubtask: check-settings
        output:
          valueFromParameter:
            outputParameterKey: output
            producerSubtask: check-settings
        run_settings:
          valueFromParameter:
            outputParameterKey: run_settings
            producerSubtask: check-settings
    tasks:
      check-settings:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-check-settings
        inputs:
          parameters:
            activation_checkpointing:
              componentInputParameter: activation_checkpointing
            adam_beta1:
              componentInputParameter: adam_beta1
            adam_beta2:
              componentInputParameter: adam_beta2
            adam_epsilon:
              componentInputParameter: adam_epsilon
            algorithm:
              componentInputParameter: algorithm
            annotations:
              componentInputParameter: annotations
            backend:
              componentInputParameter: backend
            batch_size:
              componentInputParameter: batch_size
            benchmarks:
              componentInputParameter: benchmarks
            beta:
              componentInputParameter: beta
            ca_bundle:
              componentInputParameter: ca_bundle
            chat_template:
              componentInputParameter: chat_template
            checkpoint_steps:
              componentInputParameter: checkpoint_steps
            compare_published:
              componentInputParameter: compare_published
            compile:
              componentInputParameter: compile
            confidence:
              componentInputParameter: confidence
            cpu:
              componentInputParameter: cpu
            cpu_offload:
              componentInputParameter: cpu_offload
            dataset:
              componentInputParameter: dataset
            dataset_split:
              componentInputParameter: dataset_split
            dataset_subset:
              componentInputParameter: dataset_subset
            deadline_hours:
              componentInputParameter: deadline_hours
            device_memory:
              componentInputParameter: device_memory
            dtype:
              componentInputParameter: dtype
            encoding:
              componentInputParameter: encoding
            env:
              componentInputParameter: env
            epochs:
              componentInputParameter: epochs
            eval_dataset:
              componentInputParameter: eval_dataset
            eval_fraction:
              componentInputParameter: eval_fraction
            eval_split:
              componentInputParameter: eval_split
            eval_steps:
              componentInputParameter: eval_steps
            eval_subset:
              componentInputParameter: eval_subset
            export:
              componentInputParameter: export
            extra_columns:
              componentInputParameter: extra_columns
            extra_metrics:
              componentInputParameter: extra_metrics
            extra_resources:
              componentInputParameter: extra_resources
            fs_group:
              componentInputParameter: fs_group
            gate_metric:
              componentInputParameter: gate_metric
            generate_samples:
              componentInputParameter: generate_samples
            generate_tokens:
              componentInputParameter: generate_tokens
            gguf:
              componentInputParameter: gguf
            good_label:
              componentInputParameter: good_label
            gpu_resource:
              componentInputParameter: gpu_resource
            gpus_per_node:
              componentInputParameter: gpus_per_node
            grader:
              componentInputParameter: grader
            grader_seconds:
              componentInputParameter: grader_seconds
            group_size:
              componentInputParameter: group_size
            guard_dataset:
              componentInputParameter: guard_dataset
            header:
              componentInputParameter: header
            hf_secret:
              componentInputParameter: hf_secret
            image:
              componentInputParameter: image
            image_pull_secrets:
              componentInputParameter: image_pull_secrets
            init_adapter:
              componentInputParameter: init_adapter
            job_kind:
              componentInputParameter: job_kind
            keep_versions:
              componentInputParameter: keep_versions
            labels:
              componentInputParameter: labels
            launcher:
              componentInputParameter: launcher
            learning_rate:
              componentInputParameter: learning_rate
            lora_alpha:
              componentInputParameter: lora_alpha
            lora_dropout:
              componentInputParameter: lora_dropout
            lora_rank:
              componentInputParameter: lora_rank
            lora_targets:
              componentInputParameter: lora_targets
            lr_schedule:
              componentInputParameter: lr_schedule
            max_failed_trials:
              componentInputParameter: max_failed_trials
            max_forgetting:
              componentInputParameter: max_forgetting
            max_grad_norm:
              componentInputParameter: max_grad_norm
            max_length:
              componentInputParameter: max_length
            max_new_tokens:
              componentInputParameter: max_new_tokens
            max_restarts:
              componentInputParameter: max_restarts
            max_steps:
              componentInputParameter: max_steps
            max_steps_per_epoch:
              componentInputParameter: max_steps_per_epoch
            max_trials:
              componentInputParameter: max_trials
            memory:
              componentInputParameter: memory
            method:
              componentInputParameter: method
            micro_batch_tokens:
              componentInputParameter: micro_batch_tokens
            min_delta:
              componentInputParameter: min_delta
            min_improvement:
              componentInputParameter: min_improvement
            mix:
              componentInputParameter: mix
            mlflow_experiment:
              componentInputParameter: mlflow_experiment
            mlflow_secret:
              componentInputParameter: mlflow_secret
            mlflow_uri:
              componentInputParameter: mlflow_uri
            model:
              componentInputParameter: model
            model_cache:
              componentInputParameter: model_cache
            momentum:
              componentInputParameter: momentum
            name:
              componentInputParameter: name
            node_selector:
              componentInputParameter: node_selector
            notify:
              componentInputParameter: notify
            num_nodes:
              componentInputParameter: num_nodes
            objective:
              componentInputParameter: objective
            on_bad_row:
              componentInputParameter: on_bad_row
            optimizer:
              componentInputParameter: optimizer
            orphan_minutes:
              componentInputParameter: orphan_minutes
            output:
              componentInputParameter: output
            parallel_trials:
              componentInputParameter: parallel_trials
            parallelism:
              componentInputParameter: parallelism
            patience:
              componentInputParameter: patience
            pod_patch:
              componentInputParameter: pod_patch
            priority_class:
              componentInputParameter: priority_class
            procs_per_node:
              componentInputParameter: procs_per_node
            prompt_column:
              componentInputParameter: prompt_column
            prompt_template:
              componentInputParameter: prompt_template
            publish:
              componentInputParameter: publish
            publish_public:
              componentInputParameter: publish_public
            publish_secret:
              componentInputParameter: publish_secret
            publish_to:
              componentInputParameter: publish_to
            pvc_name:
              componentInputParameter: pvc_name
            queue:
              componentInputParameter: queue
            registry:
              componentInputParameter: registry
            require:
              componentInputParameter: require
            response_column:
              componentInputParameter: response_column
            response_template:
              componentInputParameter: response_template
            retrain:
              componentInputParameter: retrain
            router_aux_loss_coef:
              componentInputParameter: router_aux_loss_coef
            row_system_prompt:
              componentInputParameter: row_system_prompt
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            s3_secret:
              componentInputParameter: s3_secret
            search:
              componentInputParameter: search
            search_engine:
              componentInputParameter: search_engine
            seed:
              componentInputParameter: seed
            serve_account:
              componentInputParameter: serve_account
            serve_args:
              componentInputParameter: serve_args
            serve_as:
              componentInputParameter: serve_as
            serve_cpu:
              componentInputParameter: serve_cpu
            serve_gpus:
              componentInputParameter: serve_gpus
            serve_memory:
              componentInputParameter: serve_memory
            serve_minutes:
              componentInputParameter: serve_minutes
            service_account:
              componentInputParameter: service_account
            sft_weight:
              componentInputParameter: sft_weight
            shard_count:
              componentInputParameter: shard_count
            share_rows:
              componentInputParameter: share_rows
            sheet:
              componentInputParameter: sheet
            shm_size:
              componentInputParameter: shm_size
            special_tokens:
              componentInputParameter: special_tokens
            stall_minutes:
              componentInputParameter: stall_minutes
            start_minutes:
              componentInputParameter: start_minutes
            step_env:
              componentInputParameter: step_env
            step_labels:
              componentInputParameter: step_labels
            step_memory:
              componentInputParameter: step_memory
            step_node_selector:
              componentInputParameter: step_node_selector
            step_retry_policy:
              componentInputParameter: step_retry_policy
            step_tolerations:
              componentInputParameter: step_tolerations
            stop_metric:
              componentInputParameter: stop_metric
            stop_seconds:
              componentInputParameter: stop_seconds
            stop_trials:
              componentInputParameter: stop_trials
            system_prompt:
              componentInputParameter: system_prompt
            teacher:
              componentInputParameter: teacher
            teacher_top_k:
              componentInputParameter: teacher_top_k
            temperature:
              componentInputParameter: temperature
            template_args:
              componentInputParameter: template_args
            text_column:
              componentInputParameter: text_column
            text_unit:
              componentInputParameter: text_unit
            tolerations:
              componentInputParameter: tolerations
            train_on_input:
              componentInputParameter: train_on_input
            trainer_args:
              componentInputParameter: trainer_args
            trainer_image:
              componentInputParameter: trainer_image
            trainer_python:
              componentInputParameter: trainer_python
            trainer_script:
              componentInputParameter: trainer_script
            training_objective:
              componentInputParameter: training_objective
            training_runtime:
              componentInputParameter: training_runtime
            trial_steps:
              componentInputParameter: trial_steps
            trust_remote_code:
              componentInputParameter: trust_remote_code
            warmup_steps:
              componentInputParameter: warmup_steps
            weight_decay:
              componentInputParameter: weight_decay
        taskInfo:
          name: check-settings
  inputDefinitions:
    parameters:
      activation_checkpointing:
        defaultValue: auto
        description: 'Run each layer twice in place of keeping its activations: true
          or false. auto: if they would not fit.'
        isOptional: true
        parameterType: STRING
      adam_beta1:
        defaultValue: 0.9
        description: Memory of AdamW's mean.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      adam_beta2:
        defaultValue: 0.999
        description: Memory of its variance.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      adam_epsilon:
        defaultValue: 1.0e-08
        description: Added to its denominator.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      algorithm:
        defaultValue: tpe
        description: 'How the next trial''s values are chosen. One of: random, grid,
          tpe, cmaes, bayesian.'
        isOptional: true
        parameterType: STRING
      annotations:
        defaultValue: ''
        description: For the job and its pods. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      backend:
        defaultValue: auto
        description: 'What builds the network. auto: torchtune if it can do so exactly.
          nemo, torchtune_recipe and script train in place of our loop; all else then
          runs as under auto. One of: auto, torchtune, transformers, nemo, torchtune_recipe,
          script.'
        isOptional: true
        parameterType: STRING
      batch_size:
        defaultValue: -1.0
        description: 'Rows per optimiser step, over all processes. auto or -1: 8,
          or one for each GPU if there are more.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      benchmarks:
        defaultValue: ''
        description: 'lm-eval tasks to run on both models: names, or task YAML files
          or folders. Each figure is reported as TASK/METRIC. It needs the extra benchmarks.'
        isOptional: true
        parameterType: STRING
      beta:
        defaultValue: auto
        description: 'A higher value keeps the model closer to where it started; under
          orpo, it is the weight of the preference. auto: 2 for simpo, and otherwise
          0.1.'
        isOptional: true
        parameterType: STRING
      ca_bundle:
        defaultValue: ''
        description: A ConfigMap whose key ca-bundle.crt holds all the certificates
          that steps and jobs are to trust.
        isOptional: true
        parameterType: STRING
      chat_template:
        defaultValue: model
        description: 'The model''s own template, or ours, which can write tools and
          system messages. One of: model, default.'
        isOptional: true
        parameterType: STRING
      checkpoint_steps:
        defaultValue: auto
        description: 'Optimiser steps between checkpoints; one also follows every
          evaluation. auto: every 10 minutes.'
        isOptional: true
        parameterType: STRING
      compare_published:
        defaultValue: true
        description: 'Replace a model only by one that is shown to be better: true
          or false.'
        isOptional: true
        parameterType: BOOLEAN
      compile:
        defaultValue: true
        description: 'On a GPU, use FlexAttention and torch.compile if they pass a
          check at the start: true or false.'
        isOptional: true
        parameterType: BOOLEAN
      confidence:
        defaultValue: 0.95
        description: 'How sure it must be that a model is better or worse: 0.5 to
          0.999. 0: compare the bare figures.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
      cpu:
        defaultValue: ''
        description: CPUs that each pod requests, such as 8 or 500m.
        isOptional: true
        parameterType: STRING
      cpu_offload:
        defaultValue: auto
        description: 'Keep the weights and the optimiser in main memory, under fsdp:
          true or false. auto: if their shards would not fit the GPUs.'
        isOptional: true
        parameterType: STRING
      dataset:
        description: 'The rows to learn from, as CSV, JSON, Parquet, xlsx or text:
          s3://bucket/key, hf://org/name[@revision], pvc://claim/path, a file, a folder
          or a glob.'
        parameterType: STRING
      dataset_split:
        defaultValue: train
        description: The split of an hf:// dataset to learn from.
        isOptional: true
        parameterType: STRING
      dataset_subset:
        defaultValue: ''
        description: The subset (configuration) of an hf:// dataset that has several.
        isOptional: true
        parameterType: STRING
      deadline_hours:
        defaultValue: 72.0
        description: End the job after this long. The next run resumes it.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      device_memory:
        defaultValue: auto
        description: 'GB of memory for each process: its GPU''s, or its share of the
          machine''s. auto: as found, which on a cluster is only once the job has
          its GPUs.'
        isOptional: true
        parameterType: STRING
      dtype:
        defaultValue: auto
        description: 'Precision of the computation and the export. auto: bf16 on a
          GPU that has it, fp16 on an older GPU, and fp32 on a CPU. One of: auto,
          bf16, fp16, fp32.'
        isOptional: true
        parameterType: STRING
      encoding:
        defaultValue: ''
        description: 'The encoding of text files, such as cp1250. Empty: detect it.'
        isOptional: true
        parameterType: STRING
      env:
        defaultValue: ''
        description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
          with commas between, or as JSON.
        isOptional: true
        parameterType: STRING
      epochs:
        defaultValue: 3.0
        description: Passes over the training rows.
        isOptional: true
        parameterType: NUMBER_INTEGER
      eval_dataset:
        defaultValue: ''
        description: 'Separate rows to evaluate on. Empty: hold out part of the dataset.'
        isOptional: true
        parameterType: STRING
      eval_fraction:
        defaultValue: 0.05
        description: Share of the rows held out when there is no separate evaluation
          set.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      eval_split:
        defaultValue: ''
        description: The split to evaluate on, of an hf:// eval_dataset or else of
          the dataset.
        isOptional: true
        parameterType: STRING
      eval_steps:
        defaultValue: auto
        description: 'Optimiser steps between evaluations. auto: 4 to 20 evaluations
          in the run.'
        isOptional: true
        parameterType: STRING
      eval_subset:
        defaultValue: ''
        description: The subset to evaluate on, where it is not dataset_subset.
        isOptional: true
        parameterType: STRING
      export:
        defaultValue: both
        description: 'Write the merged model, the adapter, or all the method has.
          One of: both, merged, adapter.'
        isOptional: true
        parameterType: STRING
      extra_columns:
        defaultValue: ''
        description: Columns in other roles, as system=persona,reasoning=notes. The
          roles are system, context, history, tools, reasoning, feedback, rejected
          and media. feedback= means none.
        isOptional: true
        parameterType: STRING
      extra_metrics:
        defaultValue: ''
        description: 'Metrics to report for the run and its trials, beside those that
          fit the references: loss, exact_match, contains, number, accuracy, json_valid,
          json_fields, tool_call, tool_name, chrf, rouge_l, macro_f1, preference_accuracy,
          teacher_kl, or module:function (min:module:function if lower is better).'
        isOptional: true
        parameterType: STRING
      extra_resources:
        defaultValue: ''
        description: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value
          with commas between, or as JSON.
        isOptional: true
        parameterType: STRING
      fs_group:
        defaultValue: auto
        description: 'The group that owns the volume. auto: as in the step.'
        isOptional: true
        parameterType: STRING
      gate_metric:
        defaultValue: auto
        description: 'What that comparison is by: a metric as in extra_metrics, or
          reward. auto: loss, or the objective''s own, which is preference_accuracy,
          teacher_kl or reward.'
        isOptional: true
        parameterType: STRING
      generate_samples:
        defaultValue: -1.0
        description: 'Held-out rows of which both models answer every assistant turn.
          0: none. auto or -1: all, as far as generate_tokens allows.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      generate_tokens:
        defaultValue: 100000.0
        description: The budget of generate_samples=auto, in tokens of the references.
          A turn counts as at least 32.
        isOptional: true
        parameterType: NUMBER_INTEGER
      gguf:
        defaultValue: none
        description: 'Also export the model for llama.cpp and Ollama, in this type.
          It needs the extra gguf, and the types with a k need llama-quantize. One
          of: none, f16, bf16, q8_0, q6_k, q5_k_m, q5_k_s, q4_k_m, q4_k_s, q3_k_m,
          q2_k.'
        isOptional: true
        parameterType: STRING
      good_label:
        defaultValue: ''
        description: 'The value of the feedback column that marks a good answer. Any
          other marks a bad one. Empty: recognise the usual words, such as true and
          false.'
        isOptional: true
        parameterType: STRING
      gpu_resource:
        defaultValue: nvidia.com/gpu
        description: The resource name of a GPU.
        isOptional: true
        parameterType: STRING
      gpus_per_node:
        defaultValue: auto
        description: 'GPUs for each pod. auto: none on a cluster; elsewhere, those
          that are found.'
        isOptional: true
        parameterType: STRING
      grader:
        defaultValue: ''
        description: 'Scores each answer, and is reported as reward, which grpo maximises:
          a built-in metric of one answer, or module:function, called with prompt,
          answer, reference and row.'
        isOptional: true
        parameterType: STRING
      grader_seconds:
        defaultValue: 60.0
        description: Under grpo, the time after which a call of the grader counts
          as failed.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      group_size:
        defaultValue: 8.0
        description: Answers that grpo samples for each prompt.
        isOptional: true
        parameterType: NUMBER_INTEGER
      guard_dataset:
        defaultValue: ''
        description: Rows of other skills, which the model must not forget.
        isOptional: true
        parameterType: STRING
      header:
        defaultValue: auto
        description: 'Whether a table has a header: true or false. Without one, its
          columns are 1, 2 and so on.'
        isOptional: true
        parameterType: STRING
      hf_secret:
        defaultValue: kfp-finetune-hf
        description: Name of the Secret with the key HF_TOKEN. It need not exist.
        isOptional: true
        parameterType: STRING
      image:
        defaultValue: ''
        description: 'The job''s image. Empty: that of the step itself.'
        isOptional: true
        parameterType: STRING
      image_pull_secrets:
        defaultValue: ''
        description: 'Secrets to pull the image with. Empty: those of the step.'
        isOptional: true
        parameterType: STRING
      init_adapter:
        defaultValue: ''
        description: 'A PEFT adapter to continue from, at any model location. It keeps
          its shape; under method=full it is merged in first. published: that of the
          name''s current version, if there is one.'
        isOptional: true
        parameterType: STRING
      job_kind:
        defaultValue: auto
        description: 'What runs the processes. job is an Indexed Job, which needs
          no operator; local is the step''s own pod or machine. auto: the first that
          the cluster can run. One of: auto, trainjob, pytorchjob, mpijob, job, local.'
        isOptional: true
        parameterType: STRING
      keep_versions:
        defaultValue: 5.0
        description: 'Newest versions to keep, beside the current and the served ones.
          0: delete nothing from the store.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      labels:
        defaultValue: ''
        description: For the job and its pods. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      launcher:
        defaultValue: torchrun
        description: 'What starts the processes. The training is the same. One of:
          torchrun, accelerate, mpirun, deepspeed.'
        isOptional: true
        parameterType: STRING
      learning_rate:
        defaultValue: auto
        description: 'Peak learning rate. auto: 2e-4 for an adapter and 2e-5 for full,
          or less where the objective needs that.'
        isOptional: true
        parameterType: STRING
      lora_alpha:
        defaultValue: auto
        description: 'The adapter is scaled by lora_alpha / lora_rank. auto: twice
          the rank.'
        isOptional: true
        parameterType: STRING
      lora_dropout:
        defaultValue: 0.0
        description: Dropout on the adapter's input.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      lora_rank:
        defaultValue: 16.0
        description: Rank of the adapter.
        isOptional: true
        parameterType: NUMBER_INTEGER
      lora_targets:
        defaultValue: all
        description: 'Linear layers to adapt: all, or names such as q_proj,v_proj.
          A mixture''s experts are adapted only if named, as in all,experts.'
        isOptional: true
        parameterType: STRING
      lr_schedule:
        defaultValue: cosine
        description: 'How the learning rate falls after its warm-up. One of: cosine,
          linear, constant.'
        isOptional: true
        parameterType: STRING
      max_failed_trials:
        defaultValue: 3.0
        description: Trials that may fail, as by diverging, before the search does.
        isOptional: true
        parameterType: NUMBER_INTEGER
      max_forgetting:
        defaultValue: 0.05
        description: Relative rise in loss on guard_dataset, over the base's, that
          is tolerated.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      max_grad_norm:
        defaultValue: 1.0
        description: 'Gradients are clipped to this norm. 0: never.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
      max_length:
        defaultValue: auto
        description: 'Most tokens in a row. auto: the longest row, up to the model''s
          context.'
        isOptional: true
        parameterType: STRING
      max_new_tokens:
        defaultValue: auto
        description: 'Most tokens in a generated answer. auto: a quarter more than
          the longest reference, and at least 32, or 256 for grpo.'
        isOptional: true
        parameterType: STRING
      max_restarts:
        defaultValue: 3.0
        description: Restarts after a lost pod or a stall. Never after bad input.
        isOptional: true
        parameterType: NUMBER_INTEGER
      max_steps:
        defaultValue: auto
        description: 'Optimiser steps, over as many epochs as they take. auto: epochs
          decides.'
        isOptional: true
        parameterType: STRING
      max_steps_per_epoch:
        defaultValue: auto
        description: 'Where epochs decides, count an epoch as at most this many optimiser
          steps. auto: as many as its rows need.'
        isOptional: true
        parameterType: STRING
      max_trials:
        defaultValue: 10.0
        description: Trials in all.
        isOptional: true
        parameterType: NUMBER_INTEGER
      memory:
        defaultValue: ''
        description: Memory of each pod, such as 64Gi.
        isOptional: true
        parameterType: STRING
      method:
        defaultValue: lora
        description: 'Train a small LoRA or DoRA adapter, the same over 4-bit weights
          (q), or every weight. One of: lora, qlora, dora, qdora, full.'
        isOptional: true
        parameterType: STRING
      micro_batch_tokens:
        defaultValue: auto
        description: 'Most tokens computed at once. Lower it to save memory; results
          stay the same. auto: as many as fit.'
        isOptional: true
        parameterType: STRING
      min_delta:
        defaultValue: 0.0
        description: The gain in stop_metric that counts as progress.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      min_improvement:
        defaultValue: 0.0
        description: 'Relative gain in held-out loss, or in the objective''s own metric,
          below which the run is rejected (0.05 is 5 percent). 0: the model must only
          not be worse than its base.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
      mix:
        defaultValue: ''
        description: 'More datasets to train on, each with its own columns and a weight:
          dataset=chat.jsonl,weight=0.2, or a list of such mappings in JSON or YAML.'
        isOptional: true
        parameterType: STRING
      mlflow_experiment:
        defaultValue: kfp-finetune
        description: The experiment there.
        isOptional: true
        parameterType: STRING
      mlflow_secret:
        defaultValue: kfp-finetune-mlflow
        description: On a cluster, the Secret with MLFLOW_TRACKING_TOKEN, or with
          MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD. It need not exist.
        isOptional: true
        parameterType: STRING
      mlflow_uri:
        defaultValue: ''
        description: 'An MLflow server for the metrics. Empty: MLFLOW_TRACKING_URI.'
        isOptional: true
        parameterType: STRING
      model:
        description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
          pvc://claim/path, published:NAME[@vN] or a folder.'
        parameterType: STRING
      model_cache:
        defaultValue: ''
        description: A claim with models that several teams share. They are read in
          place.
        isOptional: true
        parameterType: STRING
      momentum:
        defaultValue: 0.0
        description: Momentum of SGD.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      name:
        defaultValue: ''
        description: 'The name that the model is published under, and whose current
          version it is compared with. Empty: one made of the model, the dataset,
          and any subset, split, sheet and columns that are named.'
        isOptional: true
        parameterType: STRING
      node_selector:
        defaultValue: ''
        description: Labels that a node must have. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      notify:
        defaultValue: ''
        description: 'Post each run''s outcome to a webhook. This names what holds
          its URL: on a cluster a Secret with the key url, elsewhere an environment
          variable.'
        isOptional: true
        parameterType: STRING
      num_nodes:
        defaultValue: 1.0
        description: Pods that train together.
        isOptional: true
        parameterType: NUMBER_INTEGER
      objective:
        defaultValue: loss
        description: 'What decides: loss, exact_match, contains, number, accuracy,
          json_valid, json_fields, tool_call, tool_name, chrf, rouge_l, macro_f1,
          preference_accuracy, teacher_kl, or module:function (min:module:function
          if lower is better).'
        isOptional: true
        parameterType: STRING
      on_bad_row:
        defaultValue: fail
        description: 'Stop at an unusable row, or drop and count it. One of: fail,
          skip.'
        isOptional: true
        parameterType: STRING
      optimizer:
        defaultValue: adamw
        description: 'The update rule. One of: adamw, sgd.'
        isOptional: true
        parameterType: STRING
      orphan_minutes:
        defaultValue: 10.0
        description: A job that no step has followed for so long saves and stops by
          itself.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      output:
        defaultValue: ''
        description: 'The folder, pvc://claim/path or s3://bucket/prefix that receives
          the model and the report. Empty: a folder in the store, called as the run''s
          name is.'
        isOptional: true
        parameterType: STRING
      parallel_trials:
        defaultValue: 1.0
        description: Trials at once, each with a job's full resources.
        isOptional: true
        parameterType: NUMBER_INTEGER
      parallelism:
        defaultValue: auto
        description: 'ddp gives every process the whole model, hsdp every node, and
          fsdp shards it over all processes. auto: the first of these that fits. One
          of: auto, ddp, hsdp, fsdp.'
        isOptional: true
        parameterType: STRING
      patience:
        defaultValue: 3.0
        description: 'Stop after this many evaluations without progress. 0: never
          stop early.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      pod_patch:
        defaultValue: ''
        description: JSON or YAML merged into the pod template, for anything else.
          List items merge by name; the container is named node.
        isOptional: true
        parameterType: STRING
      priority_class:
        defaultValue: ''
        description: The pods' PriorityClass.
        isOptional: true
        parameterType: STRING
      procs_per_node:
        defaultValue: auto
        description: 'Processes in each pod. auto: one a GPU, or one.'
        isOptional: true
        parameterType: STRING
      prompt_column:
        defaultValue: ''
        description: 'The column with the user''s message. Empty: recognise the usual
          names.'
        isOptional: true
        parameterType: STRING
      prompt_template:
        defaultValue: ''
        description: 'In place of prompt_column, text with columns in braces: {title}:
          {body}. alpaca: the instruction and the input under Alpaca''s preamble.'
        isOptional: true
        parameterType: STRING
      publish:
        defaultValue: true
        description: 'Make an accepted model the current version: true or false.'
        isOptional: true
        parameterType: BOOLEAN
      publish_public:
        defaultValue: false
        description: 'Make a new Hub repository public, and allow one that is: true
          or false.'
        isOptional: true
        parameterType: BOOLEAN
      publish_secret:
        defaultValue: kfp-finetune-publish
        description: Name of the Secret with the keys OCI_USERNAME and OCI_PASSWORD,
          or MODEL_REGISTRY_TOKEN. It need not exist.
        isOptional: true
        parameterType: STRING
      publish_to:
        defaultValue: ''
        description: Also copy each version to s3://bucket/prefix, hf://org/name or
          oci://registry/repository.
        isOptional: true
        parameterType: STRING
      pvc_name:
        defaultValue: kfp-finetune
        description: The PersistentVolumeClaim that holds the store.
        isOptional: true
        parameterType: STRING
      queue:
        defaultValue: ''
        description: A Kueue LocalQueue, which admits all the pods together.
        isOptional: true
        parameterType: STRING
      registry:
        defaultValue: ''
        description: The URL of a Kubeflow Model Registry, to register each version
          in.
        isOptional: true
        parameterType: STRING
      require:
        defaultValue: ''
        description: Floors that the model must meet on the held-out rows, such as
          macro_f1>=0.9,json_valid>=1,f1[fraud]>=0.8,loss<0.5, or on benchmarks, such
          as arc_easy/acc>=0.5.
        isOptional: true
        parameterType: STRING
      response_column:
        defaultValue: ''
        description: The column with the answer to learn, or the chosen one. Goes
          with prompt_column.
        isOptional: true
        parameterType: STRING
      response_template:
        defaultValue: ''
        description: In place of response_column, text with columns in braces.
        isOptional: true
        parameterType: STRING
      retrain:
        defaultValue: true
        description: 'After trials of trial_steps, train anew with the best settings,
          in full: true or false. false exports the short trial.'
        isOptional: true
        parameterType: BOOLEAN
      router_aux_loss_coef:
        defaultValue: auto
        description: 'Weight of a mixture''s load-balancing loss. auto: that of the
          model''s config if it sets output_router_logits, and otherwise 0.'
        isOptional: true
        parameterType: STRING
      row_system_prompt:
        defaultValue: keep
        description: 'Keep a row''s own system messages, or drop them, so that system_prompt
          replaces them. One of: keep, drop.'
        isOptional: true
        parameterType: STRING
      s3_endpoint:
        defaultValue: ''
        description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
          or else AWS.'
        isOptional: true
        parameterType: STRING
      s3_region:
        defaultValue: ''
        description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
        isOptional: true
        parameterType: STRING
      s3_secret:
        defaultValue: kfp-finetune-s3
        description: Name of the Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
          It need not exist.
        isOptional: true
        parameterType: STRING
      search:
        defaultValue: ''
        description: The settings to vary, as name=values with commas between, or
          as JSON. Values are log(low,high), uniform(low,high), int(low,high), or
          values with commas between.
        isOptional: true
        parameterType: STRING
      search_engine:
        defaultValue: auto
        description: 'What runs the search. auto: Katib, where it can. One of: auto,
          katib, optuna.'
        isOptional: true
        parameterType: STRING
      seed:
        defaultValue: 0.0
        description: Seed of the row order and the adapter's start.
        isOptional: true
        parameterType: NUMBER_INTEGER
      serve_account:
        defaultValue: ''
        description: Its ServiceAccount, which for a bucket holds the credentials.
        isOptional: true
        parameterType: STRING
      serve_args:
        defaultValue: ''
        description: 'Arguments for the model server, as in a shell: ''--max_model_len=32768
          --dtype=bfloat16''. Empty: what the service has, at first a context that
          fits the rows.'
        isOptional: true
        parameterType: STRING
      serve_as:
        defaultValue: ''
        description: A KServe InferenceService to point at the current version.
        isOptional: true
        parameterType: STRING
      serve_cpu:
        defaultValue: ''
        description: 'CPUs of each replica, as its request and its limit, such as
          8 or 500m. Empty: what the service has, at first its runtime''s, which is
          1 in KServe''s own.'
        isOptional: true
        parameterType: STRING
      serve_gpus:
        defaultValue: 1.0
        description: GPUs of each replica (nvidia.com/gpu).
        isOptional: true
        parameterType: NUMBER_INTEGER
      serve_memory:
        defaultValue: 24Gi
        description: Memory of each replica.
        isOptional: true
        parameterType: STRING
      serve_minutes:
        defaultValue: 30.0
        description: 'Time to wait for it to be ready. 0: do not wait.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
      service_account:
        defaultValue: ''
        description: 'The pods'' ServiceAccount. It needs no rights in Kubernetes.
          Empty: the step''s, without its token, if only its role reaches the store''s
          bucket.'
        isOptional: true
        parameterType: STRING
      sft_weight:
        defaultValue: 0.0
        description: Weight of the supervised loss on the chosen answers, which is
          added to that of a preference objective or of distill.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      shard_count:
        defaultValue: 1.0
        description: Steps that tokenise the data side by side. Each uses all of its
          cores.
        isOptional: true
        parameterType: NUMBER_INTEGER
      share_rows:
        defaultValue: false
        description: 'Quote rows, answers and the system prompt in the report that
          KFP''s UI shows to all who can see the run: true or false. The report in
          the output always has them.'
        isOptional: true
        parameterType: BOOLEAN
      sheet:
        defaultValue: ''
        description: The sheet of an xlsx file that has several.
        isOptional: true
        parameterType: STRING
      shm_size:
        defaultValue: 8Gi
        description: Size of /dev/shm, through which a node's GPUs talk.
        isOptional: true
        parameterType: STRING
      special_tokens:
        defaultValue: text
        description: 'Whether a special token that a row spells out, such as <|im_end|>,
          stays text or becomes that token. One of: text, control.'
        isOptional: true
        parameterType: STRING
      stall_minutes:
        defaultValue: 30.0
        description: Restart a job, or fail a step, whose work makes no progress for
          so long.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      start_minutes:
        defaultValue: 60.0
        description: Give up on pods that have not started by then, apart from time
          in a queue.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      step_env:
        defaultValue: ''
        description: Environment variables, such as HF_ENDPOINT or HTTPS_PROXY. As
          name=value with commas between, or as JSON.
        isOptional: true
        parameterType: STRING
      step_labels:
        defaultValue: ''
        description: The pods' labels. As name=value with commas between, or as JSON.
        isOptional: true
        parameterType: STRING
      step_memory:
        defaultValue: 1Gi
        description: Memory that each pod requests.
        isOptional: true
        parameterType: STRING
      step_node_selector:
        defaultValue: ''
        description: Labels that a node must have. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      step_retry_policy:
        defaultValue: auto
        description: 'Which endings of a step''s pod Argo retries. auto: as the server
          is set up. KFP 2.17 and earlier refuse a pipeline with any other value.
          One of: auto, Always, OnFailure, OnError.'
        isOptional: true
        parameterType: STRING
      step_tolerations:
        defaultValue: ''
        description: Kubernetes tolerations, as a JSON or YAML list.
        isOptional: true
        parameterType: STRING
      stop_metric:
        defaultValue: loss
        description: 'What chooses the best checkpoint and counts as progress: loss,
          a metric as in extra_metrics, or reward. Most metrics generate answers at
          every evaluation.'
        isOptional: true
        parameterType: STRING
      stop_seconds:
        defaultValue: 120.0
        description: Time that a job gets to save before it is killed.
        isOptional: true
        parameterType: NUMBER_INTEGER
      stop_trials:
        defaultValue: true
        description: 'Stop a trial whose held-out loss is behind the median: true
          or false.'
        isOptional: true
        parameterType: BOOLEAN
      system_prompt:
        defaultValue: ''
        description: A system message for every conversation, put before a row's own.
        isOptional: true
        parameterType: STRING
      teacher:
        defaultValue: ''
        description: The model that distill learns from, at any model location. It
          needs the same tokenizer as model.
        isOptional: true
        parameterType: STRING
      teacher_top_k:
        defaultValue: 64.0
        description: How many of the teacher's likeliest tokens are stored for each
          learned token. All others count as one.
        isOptional: true
        parameterType: NUMBER_INTEGER
      temperature:
        defaultValue: 1.0
        description: Temperature at which grpo samples them.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      template_args:
        defaultValue: ''
        description: Variables for the chat template, as JSON, YAML or enable_thinking=false.
          A server must pass the same ones.
        isOptional: true
        parameterType: STRING
      text_column:
        defaultValue: ''
        description: A column to learn whole as plain text, where there are others.
        isOptional: true
        parameterType: STRING
      text_unit:
        defaultValue: auto
        description: 'What makes a row of a plain text file. auto: paragraphs if it
          has any, and they are not very long. One of: auto, paragraph, line, file.'
        isOptional: true
        parameterType: STRING
      tolerations:
        defaultValue: ''
        description: Kubernetes tolerations, as a JSON or YAML list.
        isOptional: true
        parameterType: STRING
      train_on_input:
        defaultValue: false
        description: Learn every token of a conversation, and not only its answers.
        isOptional: true
        parameterType: BOOLEAN
      trainer_args:
        defaultValue: ''
        description: The script's arguments, or key=value overrides of NeMo's or torchtune's
          config, with spaces between.
        isOptional: true
        parameterType: STRING
      trainer_image:
        defaultValue: ''
        description: 'The image of the trainer''s job. All other jobs keep image.
          Empty: image.'
        isOptional: true
        parameterType: STRING
      trainer_python:
        defaultValue: ''
        description: 'The trainer''s Python, such as that of another virtual environment.
          Empty: ours, or on a cluster the image''s python3.'
        isOptional: true
        parameterType: STRING
      trainer_script:
        defaultValue: ''
        description: 'The Python file that trains under backend=script: a path, or
          pvc://claim/train.py.'
        isOptional: true
        parameterType: STRING
      training_objective:
        defaultValue: auto
        description: 'What to learn from: answers (sft), pairs of a chosen and a rejected
          answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher (distill)
          or a grader (grpo). auto: dpo for rows that have only a pair, and otherwise
          sft. One of: auto, sft, dpo, ipo, orpo, simpo, kto, distill, grpo.'
        isOptional: true
        parameterType: STRING
      training_runtime:
        defaultValue: kfp-finetune
        description: The TrainingRuntime of a TrainJob.
        isOptional: true
        parameterType: STRING
      trial_steps:
        defaultValue: auto
        description: 'Optimiser steps of a trial. auto: those of a whole run.'
        isOptional: true
        parameterType: STRING
      trust_remote_code:
        defaultValue: false
        description: 'Run the Python code that comes with the model: true or false.'
        isOptional: true
        parameterType: BOOLEAN
      warmup_steps:
        defaultValue: auto
        description: 'Steps in which the rate rises. auto: 5 percent of all.'
        isOptional: true
        parameterType: STRING
      weight_decay:
        defaultValue: 0.0
        description: Decay of the trained matrices; not of norms and biases.
        isOptional: true
        parameterType: NUMBER_DOUBLE
  outputDefinitions:
    parameters:
      name:
        description: The name that versions are published under, worked out if it
          was not given.
        parameterType: STRING
      output:
        description: The folder that will receive the result.
        parameterType: STRING
      run_settings:
        description: All the settings as JSON, for the input of that name of any later
          step.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
