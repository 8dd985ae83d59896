# PIPELINE DEFINITION
# Name: finetune
# Description: Fine-tune a language model on a dataset, and publish it if it is better.
# Inputs:
#    activation_checkpointing: str [Default: 'auto']
#    adam_beta1: float [Default: 0.9]
#    adam_beta2: float [Default: 0.999]
#    adam_epsilon: float [Default: 1e-08]
#    annotations: str [Default: '']
#    backend: str [Default: 'auto']
#    batch_size: int [Default: 8.0]
#    chat_template: str [Default: 'model']
#    checkpoint_steps: str [Default: 'auto']
#    compare_published: bool [Default: True]
#    compile: bool [Default: True]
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
#    extra_metrics: str [Default: '']
#    extra_resources: str [Default: '']
#    fs_group: str [Default: 'auto']
#    gate_metric: str [Default: 'loss']
#    generate_samples: int [Default: 32.0]
#    gpu_resource: str [Default: 'nvidia.com/gpu']
#    gpus_per_node: str [Default: 'auto']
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
#    max_forgetting: float [Default: 0.05]
#    max_grad_norm: float [Default: 1.0]
#    max_length: str [Default: 'auto']
#    max_new_tokens: str [Default: 'auto']
#    max_restarts: int [Default: 3.0]
#    max_steps: str [Default: 'auto']
#    memory: str [Default: '']
#    method: str [Default: 'lora']
#    micro_batch_tokens: str [Default: 'auto']
#    min_delta: float [Default: 0.0]
#    min_improvement: float [Default: 0.0]
#    mlflow_experiment: str [Default: 'kfp-finetune']
#    mlflow_secret: str [Default: 'kfp-finetune-mlflow']
#    mlflow_uri: str [Default: '']
#    model: str
#    momentum: float [Default: 0.0]
#    name: str [Default: '']
#    node_selector: str [Default: '']
#    num_nodes: int [Default: 1.0]
#    on_bad_row: str [Default: 'fail']
#    optimizer: str [Default: 'adamw']
#    orphan_minutes: float [Default: 10.0]
#    output: str [Default: '']
#    parallelism: str [Default: 'auto']
#    patience: int [Default: 3.0]
#    pod_patch: str [Default: '']
#    priority_class: str [Default: '']
#    procs_per_node: str [Default: 'auto']
#    prompt_column: str [Default: '']
#    prompt_template: str [Default: '']
#    publish: bool [Default: True]
#    publish_public: bool [Default: False]
#    publish_to: str [Default: '']
#    pvc_name: str [Default: 'kfp-finetune']
#    queue: str [Default: '']
#    response_column: str [Default: '']
#    response_template: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    s3_secret: str [Default: 'kfp-finetune-s3']
#    seed: int [Default: 0.0]
#    serve_account: str [Default: '']
#    serve_as: str [Default: '']
#    serve_gpus: int [Default: 1.0]
#    serve_memory: str [Default: '24Gi']
#    serve_minutes: float [Default: 30.0]
#    service_account: str [Default: '']
#    shard_count: int [Default: 1.0]
#    sheet: str [Default: '']
#    shm_size: str [Default: '8Gi']
#    stall_minutes: float [Default: 30.0]
#    start_minutes: float [Default: 60.0]
#    stop_seconds: int [Default: 120.0]
#    system_prompt: str [Default: '']
#    text_column: str [Default: '']
#    text_unit: str [Default: 'auto']
#    tolerations: str [Default: '']
#    training_runtime: str [Default: 'kfp-finetune']
#    trust_remote_code: bool [Default: False]
#    warmup_steps: str [Default: 'auto']
#    weight_decay: float [Default: 0.0]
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
            One of: auto, torchtune, transformers.'
          isOptional: true
          parameterType: STRING
        batch_size:
          defaultValue: 8.0
          description: Rows per optimiser step, over all processes.
          isOptional: true
          parameterType: NUMBER_INTEGER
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
          description: 'Reject a model that is worse than the published one: true
            or false.'
          isOptional: true
          parameterType: BOOLEAN
        compile:
          defaultValue: true
          description: 'On a GPU, use FlexAttention and torch.compile if they pass
            a check at the start: true or false.'
          isOptional: true
          parameterType: BOOLEAN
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
            a GPU that has it, otherwise fp32. One of: auto, bf16, fp32.'
          isOptional: true
          parameterType: STRING
        encoding:
          defaultValue: ''
          description: 'Of text files, such as cp1250. Empty: Unicode or Windows-1252.'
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
        extra_metrics:
          defaultValue: ''
          description: More metrics of those forms, to report for the run and its
            trials.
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
          defaultValue: loss
          description: 'What that comparison is by: loss, exact_match, or module:function
            (min:module:function if lower is better). It must also beat the base.'
          isOptional: true
          parameterType: STRING
        generate_samples:
          defaultValue: 32.0
          description: 'Held-out rows that both models answer. 0: none.'
          isOptional: true
          parameterType: NUMBER_INTEGER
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
          description: A PEFT adapter to continue from, at any model location. It
            keeps its shape; under method=full it is merged in first.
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
          description: 'Peak learning rate. auto: 2e-4 for an adapter, 2e-5 for full.'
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
          description: 'Linear layers to adapt: all, or names such as q_proj,v_proj.'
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
            the longest reference, and at least 32.'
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
          description: The drop in held-out loss that counts as progress.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        min_improvement:
          defaultValue: 0.0
          description: 'Relative drop in held-out loss below which the run is rejected
            (0.05 is 5 percent). 0: any drop will do.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
            pvc://claim/path or a folder.'
          parameterType: STRING
        momentum:
          defaultValue: 0.0
          description: Momentum of SGD.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        name:
          defaultValue: ''
          description: 'The line of versions that the model is compared with and published
            into. Empty: one named after the model and the dataset.'
          isOptional: true
          parameterType: STRING
        node_selector:
          defaultValue: ''
          description: Labels that a node must have. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        num_nodes:
          defaultValue: 1.0
          description: Pods that train together.
          isOptional: true
          parameterType: NUMBER_INTEGER
        objective:
          defaultValue: loss
          description: 'What decides: loss, exact_match, or module:function (min:module:function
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
          description: 'ddp gives every process the whole model, fsdp a shard. auto:
            ddp if it fits. One of: auto, ddp, fsdp.'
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
            {body}.'
          isOptional: true
          parameterType: STRING
        publish:
          defaultValue: true
          description: 'Make an accepted model the current version: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        publish_public:
          defaultValue: false
          description: 'Make a new Hub repository public: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        publish_to:
          defaultValue: ''
          description: Also copy each version to s3://bucket/prefix or hf://org/name.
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
        response_column:
          defaultValue: ''
          description: The column with the answer to learn. Goes with prompt_column.
          isOptional: true
          parameterType: STRING
        response_template:
          defaultValue: ''
          description: In place of response_column, text with columns in braces.
          isOptional: true
          parameterType: STRING
        retrain:
          defaultValue: false
          description: 'Train anew with the best settings, in full, in place of exporting
            the best trial: true or false.'
          isOptional: true
          parameterType: BOOLEAN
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
        serve_as:
          defaultValue: ''
          description: A KServe InferenceService to point at the current version.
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
          description: The pods' ServiceAccount. They need no rights.
          isOptional: true
          parameterType: STRING
        shard_count:
          defaultValue: 1.0
          description: Steps that tokenise the data side by side. Each uses all of
            its cores.
          isOptional: true
          parameterType: NUMBER_INTEGER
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
        stall_minutes:
          defaultValue: 30.0
          description: Restart a running job that makes no progress for so long.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        start_minutes:
          defaultValue: 60.0
          description: Give up on pods that have not started by then, apart from time
            in a queue.
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
        text_column:
          defaultValue: ''
          description: A column to learn whole as plain text, where there are others.
          isOptional: true
          parameterType: STRING
        text_unit:
          defaultValue: auto
          description: 'What makes a row of a plain text file. auto: paragraphs if
            it has any. One of: auto, paragraph, line, file.'
          isOptional: true
          parameterType: STRING
        tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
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
          description: The line of versions, worked out if it was not given.
          parameterType: STRING
        output:
          description: The folder that will receive the result.
          parameterType: STRING
        run_settings:
          description: All the settings as JSON, for the report.
          parameterType: STRING
  comp-clean-up:
    executorLabel: exec-clean-up
    inputDefinitions:
      parameters:
        run_id:
          defaultValue: ''
          description: What labels this run's jobs. A call from Python fills it in.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        deleted:
          description: The names of the jobs, with spaces between.
          parameterType: STRING
  comp-condition-1:
    dag:
      tasks:
        for-loop-2:
          componentRef:
            name: comp-for-loop-2
          dependentTasks:
          - list-shards
          inputs:
            parameters:
              pipelinechannel--chat_template:
                componentInputParameter: pipelinechannel--chat_template
              pipelinechannel--dataset:
                componentInputParameter: pipelinechannel--dataset
              pipelinechannel--encoding:
                componentInputParameter: pipelinechannel--encoding
              pipelinechannel--eval_dataset:
                componentInputParameter: pipelinechannel--eval_dataset
              pipelinechannel--eval_fraction:
                componentInputParameter: pipelinechannel--eval_fraction
              pipelinechannel--header:
                componentInputParameter: pipelinechannel--header
              pipelinechannel--list-shards-Output:
                taskOutputParameter:
                  outputParameterKey: Output
                  producerTask: list-shards
              pipelinechannel--max_length:
                componentInputParameter: pipelinechannel--max_length
              pipelinechannel--model:
                componentInputParameter: pipelinechannel--model
              pipelinechannel--on_bad_row:
                componentInputParameter: pipelinechannel--on_bad_row
              pipelinechannel--prompt_column:
                componentInputParameter: pipelinechannel--prompt_column
              pipelinechannel--prompt_template:
                componentInputParameter: pipelinechannel--prompt_template
              pipelinechannel--pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              pipelinechannel--response_column:
                componentInputParameter: pipelinechannel--response_column
              pipelinechannel--response_template:
                componentInputParameter: pipelinechannel--response_template
              pipelinechannel--s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              pipelinechannel--s3_region:
                componentInputParameter: pipelinechannel--s3_region
              pipelinechannel--shard_count:
                componentInputParameter: pipelinechannel--shard_count
              pipelinechannel--sheet:
                componentInputParameter: pipelinechannel--sheet
              pipelinechannel--system_prompt:
                componentInputParameter: pipelinechannel--system_prompt
              pipelinechannel--text_column:
                componentInputParameter: pipelinechannel--text_column
              pipelinechannel--text_unit:
                componentInputParameter: pipelinechannel--text_unit
          parameterIterator:
            itemInput: pipelinechannel--list-shards-Output-loop-item
            items:
              inputParameter: pipelinechannel--list-shards-Output
          taskInfo:
            name: for-loop-2
        list-shards:
          cachingOptions: {}
          componentRef:
            name: comp-list-shards
          inputs:
            parameters:
              shard_count:
                componentInputParameter: pipelinechannel--shard_count
          taskInfo:
            name: list-shards
    inputDefinitions:
      parameters:
        pipelinechannel--chat_template:
          parameterType: STRING
        pipelinechannel--dataset:
          parameterType: STRING
        pipelinechannel--encoding:
          parameterType: STRING
        pipelinechannel--eval_dataset:
          parameterType: STRING
        pipelinechannel--eval_fraction:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--header:
          parameterType: STRING
        pipelinechannel--max_length:
          parameterType: STRING
        pipelinechannel--model:
          parameterType: STRING
        pipelinechannel--on_bad_row:
          parameterType: STRING
        pipelinechannel--prompt_column:
          parameterType: STRING
        pipelinechannel--prompt_template:
          parameterType: STRING
        pipelinechannel--pvc_name:
          parameterType: STRING
        pipelinechannel--response_column:
          parameterType: STRING
        pipelinechannel--response_template:
          parameterType: STRING
        pipelinechannel--s3_endpoint:
          parameterType: STRING
        pipelinechannel--s3_region:
          parameterType: STRING
        pipelinechannel--shard_count:
          parameterType: NUMBER_INTEGER
        pipelinechannel--sheet:
          parameterType: STRING
        pipelinechannel--system_prompt:
          parameterType: STRING
        pipelinechannel--text_column:
          parameterType: STRING
        pipelinechannel--text_unit:
          parameterType: STRING
  comp-condition-2:
    dag:
      tasks:
        serve:
          cachingOptions: {}
          componentRef:
            name: comp-serve
          inputs:
            parameters:
              name:
                componentInputParameter: pipelinechannel--check-settings-name
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              serve_account:
                componentInputParameter: pipelinechannel--serve_account
              serve_as:
                componentInputParameter: pipelinechannel--serve_as
              serve_gpus:
                componentInputParameter: pipelinechannel--serve_gpus
              serve_memory:
                componentInputParameter: pipelinechannel--serve_memory
              serve_minutes:
                componentInputParameter: pipelinechannel--serve_minutes
          taskInfo:
            name: serve
    inputDefinitions:
      parameters:
        pipelinechannel--check-settings-name:
          parameterType: STRING
        pipelinechannel--pvc_name:
          parameterType: STRING
        pipelinechannel--s3_endpoint:
          parameterType: STRING
        pipelinechannel--s3_region:
          parameterType: STRING
        pipelinechannel--serve_account:
          parameterType: STRING
        pipelinechannel--serve_as:
          parameterType: STRING
        pipelinechannel--serve_gpus:
          parameterType: NUMBER_INTEGER
        pipelinechannel--serve_memory:
          parameterType: STRING
        pipelinechannel--serve_minutes:
          parameterType: NUMBER_DOUBLE
  comp-deliver:
    executorLabel: exec-deliver
    inputDefinitions:
      parameters:
        output:
          description: The folder, pvc://claim/path or s3://bucket/prefix to fill.
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        report:
          description: The output of publish, or of report.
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
        training:
          description: The output of train.
          parameterType: STRING
    outputDefinitions:
      parameters:
        output:
          description: The folder with model/, adapter/, metrics.jsonl, result.json
            and report.html.
          parameterType: STRING
  comp-download-dataset:
    executorLabel: exec-download-dataset
    inputDefinitions:
      parameters:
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
        eval_dataset:
          defaultValue: ''
          description: 'Separate rows to evaluate on. Empty: hold out part of the
            dataset.'
          isOptional: true
          parameterType: STRING
        eval_split:
          defaultValue: ''
          description: The split to evaluate on, of an hf:// eval_dataset or else
            of the dataset.
          isOptional: true
          parameterType: STRING
        eval_subset:
          defaultValue: ''
          description: The subset to evaluate on, where it is not dataset_subset.
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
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
    outputDefinitions:
      parameters:
        dataset:
          description: The folder of the training files; a file that needs no download
            stays a file.
          parameterType: STRING
        eval_dataset:
          description: The same for the evaluation set. Empty if there is none.
          parameterType: STRING
  comp-download-model:
    executorLabel: exec-download-model
    inputDefinitions:
      parameters:
        backend:
          defaultValue: auto
          description: 'What builds the network. auto: torchtune if it can do so exactly.
            One of: auto, torchtune, transformers.'
          isOptional: true
          parameterType: STRING
        model:
          description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
            pvc://claim/path or a folder.'
          parameterType: STRING
        only_if_trainable:
          defaultValue: false
          description: Refuse a model that train would refuse, before its weights
            are fetched.
          isOptional: true
          parameterType: BOOLEAN
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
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
        trust_remote_code:
          defaultValue: false
          description: 'Run the Python code that comes with the model: true or false.'
          isOptional: true
          parameterType: BOOLEAN
    outputDefinitions:
      parameters:
        model:
          description: The model's folder. To alter the model, write a copy elsewhere
            in the store.
          parameterType: STRING
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      parameters:
        activation_checkpointing:
          defaultValue: auto
          description: 'Run each layer twice in place of keeping its activations:
            true or false. auto: if they would not fit.'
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
            One of: auto, torchtune, transformers.'
          isOptional: true
          parameterType: STRING
        compile:
          defaultValue: true
          description: 'On a GPU, use FlexAttention and torch.compile if they pass
            a check at the start: true or false.'
          isOptional: true
          parameterType: BOOLEAN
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
        data:
          description: The output of prepare_dataset.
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
            a GPU that has it, otherwise fp32. One of: auto, bf16, fp32.'
          isOptional: true
          parameterType: STRING
        env:
          defaultValue: ''
          description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
            with commas between, or as JSON.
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
        generate_samples:
          defaultValue: 32.0
          description: 'Held-out rows that both models answer. 0: none.'
          isOptional: true
          parameterType: NUMBER_INTEGER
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
        job_kind:
          defaultValue: auto
          description: 'What runs the processes. job is an Indexed Job, which needs
            no operator; local is the step''s own pod or machine. auto: the first
            that the cluster can run. One of: auto, trainjob, pytorchjob, mpijob,
            job, local.'
          isOptional: true
          parameterType: STRING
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
        max_new_tokens:
          defaultValue: auto
          description: 'Most tokens in a generated answer. auto: a quarter more than
            the longest reference, and at least 32.'
          isOptional: true
          parameterType: STRING
        max_restarts:
          defaultValue: 3.0
          description: Restarts after a lost pod or a stall. Never after bad input.
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          defaultValue: ''
          description: Memory of each pod, such as 64Gi.
          isOptional: true
          parameterType: STRING
        micro_batch_tokens:
          defaultValue: auto
          description: 'Most tokens computed at once. Lower it to save memory; results
            stay the same. auto: as many as fit.'
          isOptional: true
          parameterType: STRING
        model:
          description: 'The base model: the output of download_model, or any model
            location.'
          parameterType: STRING
        node_selector:
          defaultValue: ''
          description: Labels that a node must have. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        num_nodes:
          defaultValue: 1.0
          description: Pods that train together.
          isOptional: true
          parameterType: NUMBER_INTEGER
        orphan_minutes:
          defaultValue: 10.0
          description: A job that no step has followed for so long saves and stops
            by itself.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        parallelism:
          defaultValue: auto
          description: 'ddp gives every process the whole model, fsdp a shard. auto:
            ddp if it fits. One of: auto, ddp, fsdp.'
          isOptional: true
          parameterType: STRING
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
        run_id:
          defaultValue: ''
          description: What labels this run's jobs. A call from Python fills it in.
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
        service_account:
          defaultValue: ''
          description: The pods' ServiceAccount. They need no rights.
          isOptional: true
          parameterType: STRING
        shm_size:
          defaultValue: 8Gi
          description: Size of /dev/shm, through which a node's GPUs talk.
          isOptional: true
          parameterType: STRING
        stall_minutes:
          defaultValue: 30.0
          description: Restart a running job that makes no progress for so long.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        start_minutes:
          defaultValue: 60.0
          description: Give up on pods that have not started by then, apart from time
            in a queue.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        stop_seconds:
          defaultValue: 120.0
          description: Time that a job gets to save before it is killed.
          isOptional: true
          parameterType: NUMBER_INTEGER
        tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
          isOptional: true
          parameterType: STRING
        training_runtime:
          defaultValue: kfp-finetune
          description: The TrainingRuntime of a TrainJob.
          isOptional: true
          parameterType: STRING
        trust_remote_code:
          defaultValue: false
          description: 'Run the Python code that comes with the model: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        tuned_model:
          description: The output of train, any model location, or the folder of a
            LoRA adapter.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
          description: Loss, perplexity and exact match of both models.
      parameters:
        evaluation:
          description: 'The folder with evaluation.json: the scores, and both models''
            answers.'
          parameterType: STRING
  comp-exit-handler-1:
    dag:
      tasks:
        check-settings:
          cachingOptions: {}
          componentRef:
            name: comp-check-settings
          inputs:
            parameters:
              activation_checkpointing:
                componentInputParameter: pipelinechannel--activation_checkpointing
              adam_beta1:
                componentInputParameter: pipelinechannel--adam_beta1
              adam_beta2:
                componentInputParameter: pipelinechannel--adam_beta2
              adam_epsilon:
                componentInputParameter: pipelinechannel--adam_epsilon
              annotations:
                componentInputParameter: pipelinechannel--annotations
              backend:
                componentInputParameter: pipelinechannel--backend
              batch_size:
                componentInputParameter: pipelinechannel--batch_size
              chat_template:
                componentInputParameter: pipelinechannel--chat_template
              checkpoint_steps:
                componentInputParameter: pipelinechannel--checkpoint_steps
              compare_published:
                componentInputParameter: pipelinechannel--compare_published
              compile:
                componentInputParameter: pipelinechannel--compile
              cpu:
                componentInputParameter: pipelinechannel--cpu
              cpu_offload:
                componentInputParameter: pipelinechannel--cpu_offload
              dataset:
                componentInputParameter: pipelinechannel--dataset
              dataset_split:
                componentInputParameter: pipelinechannel--dataset_split
              dataset_subset:
                componentInputParameter: pipelinechannel--dataset_subset
              deadline_hours:
                componentInputParameter: pipelinechannel--deadline_hours
              device_memory:
                componentInputParameter: pipelinechannel--device_memory
              dtype:
                componentInputParameter: pipelinechannel--dtype
              encoding:
                componentInputParameter: pipelinechannel--encoding
              env:
                componentInputParameter: pipelinechannel--env
              epochs:
                componentInputParameter: pipelinechannel--epochs
              eval_dataset:
                componentInputParameter: pipelinechannel--eval_dataset
              eval_fraction:
                componentInputParameter: pipelinechannel--eval_fraction
              eval_split:
                componentInputParameter: pipelinechannel--eval_split
              eval_steps:
                componentInputParameter: pipelinechannel--eval_steps
              eval_subset:
                componentInputParameter: pipelinechannel--eval_subset
              export:
                componentInputParameter: pipelinechannel--export
              extra_metrics:
                componentInputParameter: pipelinechannel--extra_metrics
              extra_resources:
                componentInputParameter: pipelinechannel--extra_resources
              fs_group:
                componentInputParameter: pipelinechannel--fs_group
              gate_metric:
                componentInputParameter: pipelinechannel--gate_metric
              generate_samples:
                componentInputParameter: pipelinechannel--generate_samples
              gpu_resource:
                componentInputParameter: pipelinechannel--gpu_resource
              gpus_per_node:
                componentInputParameter: pipelinechannel--gpus_per_node
              guard_dataset:
                componentInputParameter: pipelinechannel--guard_dataset
              header:
                componentInputParameter: pipelinechannel--header
              hf_secret:
                componentInputParameter: pipelinechannel--hf_secret
              image:
                componentInputParameter: pipelinechannel--image
              image_pull_secrets:
                componentInputParameter: pipelinechannel--image_pull_secrets
              init_adapter:
                componentInputParameter: pipelinechannel--init_adapter
              job_kind:
                componentInputParameter: pipelinechannel--job_kind
              keep_versions:
                componentInputParameter: pipelinechannel--keep_versions
              labels:
                componentInputParameter: pipelinechannel--labels
              launcher:
                componentInputParameter: pipelinechannel--launcher
              learning_rate:
                componentInputParameter: pipelinechannel--learning_rate
              lora_alpha:
                componentInputParameter: pipelinechannel--lora_alpha
              lora_dropout:
                componentInputParameter: pipelinechannel--lora_dropout
              lora_rank:
                componentInputParameter: pipelinechannel--lora_rank
              lora_targets:
                componentInputParameter: pipelinechannel--lora_targets
              lr_schedule:
                componentInputParameter: pipelinechannel--lr_schedule
              max_forgetting:
                componentInputParameter: pipelinechannel--max_forgetting
              max_grad_norm:
                componentInputParameter: pipelinechannel--max_grad_norm
              max_length:
                componentInputParameter: pipelinechannel--max_length
              max_new_tokens:
                componentInputParameter: pipelinechannel--max_new_tokens
              max_restarts:
                componentInputParameter: pipelinechannel--max_restarts
              max_steps:
                componentInputParameter: pipelinechannel--max_steps
              memory:
                componentInputParameter: pipelinechannel--memory
              method:
                componentInputParameter: pipelinechannel--method
              micro_batch_tokens:
                componentInputParameter: pipelinechannel--micro_batch_tokens
              min_delta:
                componentInputParameter: pipelinechannel--min_delta
              min_improvement:
                componentInputParameter: pipelinechannel--min_improvement
              mlflow_experiment:
                componentInputParameter: pipelinechannel--mlflow_experiment
              mlflow_secret:
                componentInputParameter: pipelinechannel--mlflow_secret
              mlflow_uri:
                componentInputParameter: pipelinechannel--mlflow_uri
              model:
                componentInputParameter: pipelinechannel--model
              momentum:
                componentInputParameter: pipelinechannel--momentum
              name:
                componentInputParameter: pipelinechannel--name
              node_selector:
                componentInputParameter: pipelinechannel--node_selector
              num_nodes:
                componentInputParameter: pipelinechannel--num_nodes
              on_bad_row:
                componentInputParameter: pipelinechannel--on_bad_row
              optimizer:
                componentInputParameter: pipelinechannel--optimizer
              orphan_minutes:
                componentInputParameter: pipelinechannel--orphan_minutes
              output:
                componentInputParameter: pipelinechannel--output
              parallelism:
                componentInputParameter: pipelinechannel--parallelism
              patience:
                componentInputParameter: pipelinechannel--patience
              pod_patch:
                componentInputParameter: pipelinechannel--pod_patch
              priority_class:
                componentInputParameter: pipelinechannel--priority_class
              procs_per_node:
                componentInputParameter: pipelinechannel--procs_per_node
              prompt_column:
                componentInputParameter: pipelinechannel--prompt_column
              prompt_template:
                componentInputParameter: pipelinechannel--prompt_template
              publish:
                componentInputParameter: pipelinechannel--publish
              publish_public:
                componentInputParameter: pipelinechannel--publish_public
              publish_to:
                componentInputParameter: pipelinechannel--publish_to
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              queue:
                componentInputParameter: pipelinechannel--queue
              response_column:
                componentInputParameter: pipelinechannel--response_column
              response_template:
                componentInputParameter: pipelinechannel--response_template
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              s3_secret:
                componentInputParameter: pipelinechannel--s3_secret
              seed:
                componentInputParameter: pipelinechannel--seed
              serve_account:
                componentInputParameter: pipelinechannel--serve_account
              serve_as:
                componentInputParameter: pipelinechannel--serve_as
              serve_gpus:
                componentInputParameter: pipelinechannel--serve_gpus
              serve_memory:
                componentInputParameter: pipelinechannel--serve_memory
              serve_minutes:
                componentInputParameter: pipelinechannel--serve_minutes
              service_account:
                componentInputParameter: pipelinechannel--service_account
              shard_count:
                componentInputParameter: pipelinechannel--shard_count
              sheet:
                componentInputParameter: pipelinechannel--sheet
              shm_size:
                componentInputParameter: pipelinechannel--shm_size
              stall_minutes:
                componentInputParameter: pipelinechannel--stall_minutes
              start_minutes:
                componentInputParameter: pipelinechannel--start_minutes
              stop_seconds:
                componentInputParameter: pipelinechannel--stop_seconds
              system_prompt:
                componentInputParameter: pipelinechannel--system_prompt
              text_column:
                componentInputParameter: pipelinechannel--text_column
              text_unit:
                componentInputParameter: pipelinechannel--text_unit
              tolerations:
                componentInputParameter: pipelinechannel--tolerations
              training_runtime:
                componentInputParameter: pipelinechannel--training_runtime
              trust_remote_code:
                componentInputParameter: pipelinechannel--trust_remote_code
              warmup_steps:
                componentInputParameter: pipelinechannel--warmup_steps
              weight_decay:
                componentInputParameter: pipelinechannel--weight_decay
          taskInfo:
            name: check-settings
        condition-2:
          componentRef:
            name: comp-condition-2
          dependentTasks:
          - check-settings
          - deliver
          inputs:
            parameters:
              pipelinechannel--check-settings-name:
                taskOutputParameter:
                  outputParameterKey: name
                  producerTask: check-settings
              pipelinechannel--pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              pipelinechannel--s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              pipelinechannel--s3_region:
                componentInputParameter: pipelinechannel--s3_region
              pipelinechannel--serve_account:
                componentInputParameter: pipelinechannel--serve_account
              pipelinechannel--serve_as:
                componentInputParameter: pipelinechannel--serve_as
              pipelinechannel--serve_gpus:
                componentInputParameter: pipelinechannel--serve_gpus
              pipelinechannel--serve_memory:
                componentInputParameter: pipelinechannel--serve_memory
              pipelinechannel--serve_minutes:
                componentInputParameter: pipelinechannel--serve_minutes
          taskInfo:
            name: condition-2
          triggerPolicy:
            condition: inputs.parameter_values['pipelinechannel--serve_as'] != ''
        deliver:
          cachingOptions: {}
          componentRef:
            name: comp-deliver
          dependentTasks:
          - check-settings
          - publish
          - train
          inputs:
            parameters:
              output:
                taskOutputParameter:
                  outputParameterKey: output
                  producerTask: check-settings
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              report:
                taskOutputParameter:
                  outputParameterKey: report
                  producerTask: publish
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              training:
                taskOutputParameter:
                  outputParameterKey: training
                  producerTask: train
          taskInfo:
            name: deliver
        download-dataset:
          cachingOptions: {}
          componentRef:
            name: comp-download-dataset
          dependentTasks:
          - check-settings
          inputs:
            parameters:
              dataset:
                componentInputParameter: pipelinechannel--dataset
              dataset_split:
                componentInputParameter: pipelinechannel--dataset_split
              dataset_subset:
                componentInputParameter: pipelinechannel--dataset_subset
              eval_dataset:
                componentInputParameter: pipelinechannel--eval_dataset
              eval_split:
                componentInputParameter: pipelinechannel--eval_split
              eval_subset:
                componentInputParameter: pipelinechannel--eval_subset
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
          taskInfo:
            name: download-dataset
        download-model:
          cachingOptions: {}
          componentRef:
            name: comp-download-model
          dependentTasks:
          - download-dataset
          inputs:
            parameters:
              backend:
                componentInputParameter: pipelinechannel--backend
              model:
                componentInputParameter: pipelinechannel--model
              only_if_trainable:
                runtimeValue:
                  constant: true
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              trust_remote_code:
                componentInputParameter: pipelinechannel--trust_remote_code
          taskInfo:
            name: download-model
        evaluate:
          cachingOptions: {}
          componentRef:
            name: comp-evaluate
          dependentTasks:
          - download-model
          - prepare-dataset
          - train
          inputs:
            parameters:
              activation_checkpointing:
                componentInputParameter: pipelinechannel--activation_checkpointing
              annotations:
                componentInputParameter: pipelinechannel--annotations
              backend:
                componentInputParameter: pipelinechannel--backend
              compile:
                componentInputParameter: pipelinechannel--compile
              cpu:
                componentInputParameter: pipelinechannel--cpu
              cpu_offload:
                componentInputParameter: pipelinechannel--cpu_offload
              data:
                taskOutputParameter:
                  outputParameterKey: data
                  producerTask: prepare-dataset
              deadline_hours:
                componentInputParameter: pipelinechannel--deadline_hours
              device_memory:
                componentInputParameter: pipelinechannel--device_memory
              dtype:
                componentInputParameter: pipelinechannel--dtype
              env:
                componentInputParameter: pipelinechannel--env
              extra_resources:
                componentInputParameter: pipelinechannel--extra_resources
              fs_group:
                componentInputParameter: pipelinechannel--fs_group
              generate_samples:
                componentInputParameter: pipelinechannel--generate_samples
              gpu_resource:
                componentInputParameter: pipelinechannel--gpu_resource
              gpus_per_node:
                componentInputParameter: pipelinechannel--gpus_per_node
              image:
                componentInputParameter: pipelinechannel--image
              image_pull_secrets:
                componentInputParameter: pipelinechannel--image_pull_secrets
              job_kind:
                componentInputParameter: pipelinechannel--job_kind
              labels:
                componentInputParameter: pipelinechannel--labels
              launcher:
                componentInputParameter: pipelinechannel--launcher
              max_new_tokens:
                componentInputParameter: pipelinechannel--max_new_tokens
              max_restarts:
                componentInputParameter: pipelinechannel--max_restarts
              memory:
                componentInputParameter: pipelinechannel--memory
              micro_batch_tokens:
                componentInputParameter: pipelinechannel--micro_batch_tokens
              model:
                taskOutputParameter:
                  outputParameterKey: model
                  producerTask: download-model
              node_selector:
                componentInputParameter: pipelinechannel--node_selector
              num_nodes:
                componentInputParameter: pipelinechannel--num_nodes
              orphan_minutes:
                componentInputParameter: pipelinechannel--orphan_minutes
              parallelism:
                componentInputParameter: pipelinechannel--parallelism
              pod_patch:
                componentInputParameter: pipelinechannel--pod_patch
              priority_class:
                componentInputParameter: pipelinechannel--priority_class
              procs_per_node:
                componentInputParameter: pipelinechannel--procs_per_node
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              queue:
                componentInputParameter: pipelinechannel--queue
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              service_account:
                componentInputParameter: pipelinechannel--service_account
              shm_size:
                componentInputParameter: pipelinechannel--shm_size
              stall_minutes:
                componentInputParameter: pipelinechannel--stall_minutes
              start_minutes:
                componentInputParameter: pipelinechannel--start_minutes
              stop_seconds:
                componentInputParameter: pipelinechannel--stop_seconds
              tolerations:
                componentInputParameter: pipelinechannel--tolerations
              training_runtime:
                componentInputParameter: pipelinechannel--training_runtime
              trust_remote_code:
                componentInputParameter: pipelinechannel--trust_remote_code
              tuned_model:
                taskOutputParameter:
                  outputParameterKey: tuned_model
                  producerTask: train
          retryPolicy:
            backoffDuration: 10s
            backoffFactor: 2.0
            backoffMaxDuration: 3600s
            maxRetryCount: 3
          taskInfo:
            name: evaluate
        gate:
          cachingOptions: {}
          componentRef:
            name: comp-gate
          dependentTasks:
          - check-settings
          - download-model
          - evaluate
          - prepare-dataset
          - train
          inputs:
            parameters:
              annotations:
                componentInputParameter: pipelinechannel--annotations
              compare_published:
                componentInputParameter: pipelinechannel--compare_published
              cpu:
                componentInputParameter: pipelinechannel--cpu
              data:
                taskOutputParameter:
                  outputParameterKey: data
                  producerTask: prepare-dataset
              deadline_hours:
                componentInputParameter: pipelinechannel--deadline_hours
              env:
                componentInputParameter: pipelinechannel--env
              evaluation:
                taskOutputParameter:
                  outputParameterKey: evaluation
                  producerTask: evaluate
              extra_metrics:
                componentInputParameter: pipelinechannel--extra_metrics
              extra_resources:
                componentInputParameter: pipelinechannel--extra_resources
              fs_group:
                componentInputParameter: pipelinechannel--fs_group
              gate_metric:
                componentInputParameter: pipelinechannel--gate_metric
              gpu_resource:
                componentInputParameter: pipelinechannel--gpu_resource
              gpus_per_node:
                componentInputParameter: pipelinechannel--gpus_per_node
              guard_dataset:
                componentInputParameter: pipelinechannel--guard_dataset
              image:
                componentInputParameter: pipelinechannel--image
              image_pull_secrets:
                componentInputParameter: pipelinechannel--image_pull_secrets
              job_kind:
                componentInputParameter: pipelinechannel--job_kind
              labels:
                componentInputParameter: pipelinechannel--labels
              launcher:
                componentInputParameter: pipelinechannel--launcher
              max_forgetting:
                componentInputParameter: pipelinechannel--max_forgetting
              max_restarts:
                componentInputParameter: pipelinechannel--max_restarts
              memory:
                componentInputParameter: pipelinechannel--memory
              model:
                taskOutputParameter:
                  outputParameterKey: model
                  producerTask: download-model
              name:
                taskOutputParameter:
                  outputParameterKey: name
                  producerTask: check-settings
              node_selector:
                componentInputParameter: pipelinechannel--node_selector
              num_nodes:
                componentInputParameter: pipelinechannel--num_nodes
              orphan_minutes:
                componentInputParameter: pipelinechannel--orphan_minutes
              pod_patch:
                componentInputParameter: pipelinechannel--pod_patch
              priority_class:
                componentInputParameter: pipelinechannel--priority_class
              procs_per_node:
                componentInputParameter: pipelinechannel--procs_per_node
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              queue:
                componentInputParameter: pipelinechannel--queue
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              service_account:
                componentInputParameter: pipelinechannel--service_account
              shm_size:
                componentInputParameter: pipelinechannel--shm_size
              stall_minutes:
                componentInputParameter: pipelinechannel--stall_minutes
              start_minutes:
                componentInputParameter: pipelinechannel--start_minutes
              stop_seconds:
                componentInputParameter: pipelinechannel--stop_seconds
              tolerations:
                componentInputParameter: pipelinechannel--tolerations
              training:
                taskOutputParameter:
                  outputParameterKey: training
                  producerTask: train
              training_runtime:
                componentInputParameter: pipelinechannel--training_runtime
          retryPolicy:
            backoffDuration: 10s
            backoffFactor: 2.0
            backoffMaxDuration: 3600s
            maxRetryCount: 3
          taskInfo:
            name: gate
        prepare-dataset:
          cachingOptions: {}
          componentRef:
            name: comp-prepare-dataset-2
          dependentTasks:
          - download-dataset
          - download-model
          - prepare-shards
          inputs:
            parameters:
              chat_template:
                componentInputParameter: pipelinechannel--chat_template
              dataset:
                taskOutputParameter:
                  outputParameterKey: dataset
                  producerTask: download-dataset
              encoding:
                componentInputParameter: pipelinechannel--encoding
              eval_dataset:
                taskOutputParameter:
                  outputParameterKey: eval_dataset
                  producerTask: download-dataset
              eval_fraction:
                componentInputParameter: pipelinechannel--eval_fraction
              header:
                componentInputParameter: pipelinechannel--header
              max_length:
                componentInputParameter: pipelinechannel--max_length
              model:
                taskOutputParameter:
                  outputParameterKey: model
                  producerTask: download-model
              on_bad_row:
                componentInputParameter: pipelinechannel--on_bad_row
              prompt_column:
                componentInputParameter: pipelinechannel--prompt_column
              prompt_template:
                componentInputParameter: pipelinechannel--prompt_template
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              response_column:
                componentInputParameter: pipelinechannel--response_column
              response_template:
                componentInputParameter: pipelinechannel--response_template
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              shard_count:
                componentInputParameter: pipelinechannel--shard_count
              sheet:
                componentInputParameter: pipelinechannel--sheet
              system_prompt:
                componentInputParameter: pipelinechannel--system_prompt
              text_column:
                componentInputParameter: pipelinechannel--text_column
              text_unit:
                componentInputParameter: pipelinechannel--text_unit
          taskInfo:
            name: prepare-dataset
        prepare-shards:
          cachingOptions: {}
          componentRef:
            name: comp-prepare-shards
          dependentTasks:
          - download-dataset
          - download-model
          inputs:
            parameters:
              chat_template:
                componentInputParameter: pipelinechannel--chat_template
              dataset:
                taskOutputParameter:
                  outputParameterKey: dataset
                  producerTask: download-dataset
              encoding:
                componentInputParameter: pipelinechannel--encoding
              eval_dataset:
                taskOutputParameter:
                  outputParameterKey: eval_dataset
                  producerTask: download-dataset
              eval_fraction:
                componentInputParameter: pipelinechannel--eval_fraction
              header:
                componentInputParameter: pipelinechannel--header
              max_length:
                componentInputParameter: pipelinechannel--max_length
              model:
                taskOutputParameter:
                  outputParameterKey: model
                  producerTask: download-model
              on_bad_row:
                componentInputParameter: pipelinechannel--on_bad_row
              prompt_column:
                componentInputParameter: pipelinechannel--prompt_column
              prompt_template:
                componentInputParameter: pipelinechannel--prompt_template
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              response_column:
                componentInputParameter: pipelinechannel--response_column
              response_template:
                componentInputParameter: pipelinechannel--response_template
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              s3_secret:
                componentInputParameter: pipelinechannel--s3_secret
              shard_count:
                componentInputParameter: pipelinechannel--shard_count
              sheet:
                componentInputParameter: pipelinechannel--sheet
              system_prompt:
                componentInputParameter: pipelinechannel--system_prompt
              text_column:
                componentInputParameter: pipelinechannel--text_column
              text_unit:
                componentInputParameter: pipelinechannel--text_unit
          taskInfo:
            name: prepare-shards
        publish:
          cachingOptions: {}
          componentRef:
            name: comp-publish
          dependentTasks:
          - report
          inputs:
            parameters:
              annotations:
                componentInputParameter: pipelinechannel--annotations
              cpu:
                componentInputParameter: pipelinechannel--cpu
              deadline_hours:
                componentInputParameter: pipelinechannel--deadline_hours
              env:
                componentInputParameter: pipelinechannel--env
              extra_resources:
                componentInputParameter: pipelinechannel--extra_resources
              fs_group:
                componentInputParameter: pipelinechannel--fs_group
              gpu_resource:
                componentInputParameter: pipelinechannel--gpu_resource
              gpus_per_node:
                componentInputParameter: pipelinechannel--gpus_per_node
              image:
                componentInputParameter: pipelinechannel--image
              image_pull_secrets:
                componentInputParameter: pipelinechannel--image_pull_secrets
              job_kind:
                componentInputParameter: pipelinechannel--job_kind
              keep_versions:
                componentInputParameter: pipelinechannel--keep_versions
              labels:
                componentInputParameter: pipelinechannel--labels
              launcher:
                componentInputParameter: pipelinechannel--launcher
              max_restarts:
                componentInputParameter: pipelinechannel--max_restarts
              memory:
                componentInputParameter: pipelinechannel--memory
              node_selector:
                componentInputParameter: pipelinechannel--node_selector
              num_nodes:
                componentInputParameter: pipelinechannel--num_nodes
              orphan_minutes:
                componentInputParameter: pipelinechannel--orphan_minutes
              pod_patch:
                componentInputParameter: pipelinechannel--pod_patch
              priority_class:
                componentInputParameter: pipelinechannel--priority_class
              procs_per_node:
                componentInputParameter: pipelinechannel--procs_per_node
              publish:
                componentInputParameter: pipelinechannel--publish
              publish_public:
                componentInputParameter: pipelinechannel--publish_public
              publish_to:
                componentInputParameter: pipelinechannel--publish_to
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              queue:
                componentInputParameter: pipelinechannel--queue
              report:
                taskOutputParameter:
                  outputParameterKey: report
                  producerTask: report
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              service_account:
                componentInputParameter: pipelinechannel--service_account
              shm_size:
                componentInputParameter: pipelinechannel--shm_size
              stall_minutes:
                componentInputParameter: pipelinechannel--stall_minutes
              start_minutes:
                componentInputParameter: pipelinechannel--start_minutes
              stop_seconds:
                componentInputParameter: pipelinechannel--stop_seconds
              tolerations:
                componentInputParameter: pipelinechannel--tolerations
              training_runtime:
                componentInputParameter: pipelinechannel--training_runtime
          retryPolicy:
            backoffDuration: 10s
            backoffFactor: 2.0
            backoffMaxDuration: 3600s
            maxRetryCount: 3
          taskInfo:
            name: publish
        report:
          cachingOptions: {}
          componentRef:
            name: comp-report
          dependentTasks:
          - check-settings
          - evaluate
          - gate
          - train
          inputs:
            parameters:
              evaluation:
                taskOutputParameter:
                  outputParameterKey: evaluation
                  producerTask: evaluate
              gate:
                taskOutputParameter:
                  outputParameterKey: gate
                  producerTask: gate
              min_improvement:
                componentInputParameter: pipelinechannel--min_improvement
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              run_settings:
                taskOutputParameter:
                  outputParameterKey: run_settings
                  producerTask: check-settings
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              training:
                taskOutputParameter:
                  outputParameterKey: training
                  producerTask: train
              trials:
                runtimeValue:
                  constant: ''
          taskInfo:
            name: report
        train:
          cachingOptions: {}
          componentRef:
            name: comp-train
          dependentTasks:
          - check-settings
          - download-model
          - prepare-dataset
          inputs:
            parameters:
              activation_checkpointing:
                componentInputParameter: pipelinechannel--activation_checkpointing
              adam_beta1:
                componentInputParameter: pipelinechannel--adam_beta1
              adam_beta2:
                componentInputParameter: pipelinechannel--adam_beta2
              adam_epsilon:
                componentInputParameter: pipelinechannel--adam_epsilon
              annotations:
                componentInputParameter: pipelinechannel--annotations
              backend:
                componentInputParameter: pipelinechannel--backend
              batch_size:
                componentInputParameter: pipelinechannel--batch_size
              checkpoint_steps:
                componentInputParameter: pipelinechannel--checkpoint_steps
              compile:
                componentInputParameter: pipelinechannel--compile
              cpu:
                componentInputParameter: pipelinechannel--cpu
              cpu_offload:
                componentInputParameter: pipelinechannel--cpu_offload
              data:
                taskOutputParameter:
                  outputParameterKey: data
                  producerTask: prepare-dataset
              deadline_hours:
                componentInputParameter: pipelinechannel--deadline_hours
              device_memory:
                componentInputParameter: pipelinechannel--device_memory
              dtype:
                componentInputParameter: pipelinechannel--dtype
              env:
                componentInputParameter: pipelinechannel--env
              epochs:
                componentInputParameter: pipelinechannel--epochs
              eval_steps:
                componentInputParameter: pipelinechannel--eval_steps
              export:
                componentInputParameter: pipelinechannel--export
              extra_resources:
                componentInputParameter: pipelinechannel--extra_resources
              fs_group:
                componentInputParameter: pipelinechannel--fs_group
              gpu_resource:
                componentInputParameter: pipelinechannel--gpu_resource
              gpus_per_node:
                componentInputParameter: pipelinechannel--gpus_per_node
              image:
                componentInputParameter: pipelinechannel--image
              image_pull_secrets:
                componentInputParameter: pipelinechannel--image_pull_secrets
              init_adapter:
                componentInputParameter: pipelinechannel--init_adapter
              job_kind:
                componentInputParameter: pipelinechannel--job_kind
              labels:
                componentInputParameter: pipelinechannel--labels
              launcher:
                componentInputParameter: pipelinechannel--launcher
              learning_rate:
                componentInputParameter: pipelinechannel--learning_rate
              lora_alpha:
                componentInputParameter: pipelinechannel--lora_alpha
              lora_dropout:
                componentInputParameter: pipelinechannel--lora_dropout
              lora_rank:
                componentInputParameter: pipelinechannel--lora_rank
              lora_targets:
                componentInputParameter: pipelinechannel--lora_targets
              lr_schedule:
                componentInputParameter: pipelinechannel--lr_schedule
              max_grad_norm:
                componentInputParameter: pipelinechannel--max_grad_norm
              max_restarts:
                componentInputParameter: pipelinechannel--max_restarts
              max_steps:
                componentInputParameter: pipelinechannel--max_steps
              memory:
                componentInputParameter: pipelinechannel--memory
              method:
                componentInputParameter: pipelinechannel--method
              micro_batch_tokens:
                componentInputParameter: pipelinechannel--micro_batch_tokens
              min_delta:
                componentInputParameter: pipelinechannel--min_delta
              mlflow_experiment:
                componentInputParameter: pipelinechannel--mlflow_experiment
              mlflow_secret:
                componentInputParameter: pipelinechannel--mlflow_secret
              mlflow_uri:
                componentInputParameter: pipelinechannel--mlflow_uri
              model:
                taskOutputParameter:
                  outputParameterKey: model
                  producerTask: download-model
              momentum:
                componentInputParameter: pipelinechannel--momentum
              node_selector:
                componentInputParameter: pipelinechannel--node_selector
              num_nodes:
                componentInputParameter: pipelinechannel--num_nodes
              optimizer:
                componentInputParameter: pipelinechannel--optimizer
              orphan_minutes:
                componentInputParameter: pipelinechannel--orphan_minutes
              output:
                taskOutputParameter:
                  outputParameterKey: output
                  producerTask: check-settings
              parallelism:
                componentInputParameter: pipelinechannel--parallelism
              patience:
                componentInputParameter: pipelinechannel--patience
              pod_patch:
                componentInputParameter: pipelinechannel--pod_patch
              priority_class:
                componentInputParameter: pipelinechannel--priority_class
              procs_per_node:
                componentInputParameter: pipelinechannel--procs_per_node
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              queue:
                componentInputParameter: pipelinechannel--queue
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              seed:
                componentInputParameter: pipelinechannel--seed
              service_account:
                componentInputParameter: pipelinechannel--service_account
              shm_size:
                componentInputParameter: pipelinechannel--shm_size
              stall_minutes:
                componentInputParameter: pipelinechannel--stall_minutes
              start_minutes:
                componentInputParameter: pipelinechannel--start_minutes
              stop_seconds:
                componentInputParameter: pipelinechannel--stop_seconds
              tolerations:
                componentInputParameter: pipelinechannel--tolerations
              training_runtime:
                componentInputParameter: pipelinechannel--training_runtime
              trust_remote_code:
                componentInputParameter: pipelinechannel--trust_remote_code
              warmup_steps:
                componentInputParameter: pipelinechannel--warmup_steps
              weight_decay:
                componentInputParameter: pipelinechannel--weight_decay
          retryPolicy:
            backoffDuration: 10s
            backoffFactor: 2.0
            backoffMaxDuration: 3600s
            maxRetryCount: 3
          taskInfo:
            name: train
    inputDefinitions:
      parameters:
        pipelinechannel--activation_checkpointing:
          parameterType: STRING
        pipelinechannel--adam_beta1:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--adam_beta2:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--adam_epsilon:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--annotations:
          parameterType: STRING
        pipelinechannel--backend:
          parameterType: STRING
        pipelinechannel--batch_size:
          parameterType: NUMBER_INTEGER
        pipelinechannel--chat_template:
          parameterType: STRING
        pipelinechannel--checkpoint_steps:
          parameterType: STRING
        pipelinechannel--compare_published:
          parameterType: BOOLEAN
        pipelinechannel--compile:
          parameterType: BOOLEAN
        pipelinechannel--cpu:
          parameterType: STRING
        pipelinechannel--cpu_offload:
          parameterType: STRING
        pipelinechannel--dataset:
          parameterType: STRING
        pipelinechannel--dataset_split:
          parameterType: STRING
        pipelinechannel--dataset_subset:
          parameterType: STRING
        pipelinechannel--deadline_hours:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--device_memory:
          parameterType: STRING
        pipelinechannel--dtype:
          parameterType: STRING
        pipelinechannel--encoding:
          parameterType: STRING
        pipelinechannel--env:
          parameterType: STRING
        pipelinechannel--epochs:
          parameterType: NUMBER_INTEGER
        pipelinechannel--eval_dataset:
          parameterType: STRING
        pipelinechannel--eval_fraction:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--eval_split:
          parameterType: STRING
        pipelinechannel--eval_steps:
          parameterType: STRING
        pipelinechannel--eval_subset:
          parameterType: STRING
        pipelinechannel--export:
          parameterType: STRING
        pipelinechannel--extra_metrics:
          parameterType: STRING
        pipelinechannel--extra_resources:
          parameterType: STRING
        pipelinechannel--fs_group:
          parameterType: STRING
        pipelinechannel--gate_metric:
          parameterType: STRING
        pipelinechannel--generate_samples:
          parameterType: NUMBER_INTEGER
        pipelinechannel--gpu_resource:
          parameterType: STRING
        pipelinechannel--gpus_per_node:
          parameterType: STRING
        pipelinechannel--guard_dataset:
          parameterType: STRING
        pipelinechannel--header:
          parameterType: STRING
        pipelinechannel--hf_secret:
          parameterType: STRING
        pipelinechannel--image:
          parameterType: STRING
        pipelinechannel--image_pull_secrets:
          parameterType: STRING
        pipelinechannel--init_adapter:
          parameterType: STRING
        pipelinechannel--job_kind:
          parameterType: STRING
        pipelinechannel--keep_versions:
          parameterType: NUMBER_INTEGER
        pipelinechannel--labels:
          parameterType: STRING
        pipelinechannel--launcher:
          parameterType: STRING
        pipelinechannel--learning_rate:
          parameterType: STRING
        pipelinechannel--lora_alpha:
          parameterType: STRING
        pipelinechannel--lora_dropout:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--lora_rank:
          parameterType: NUMBER_INTEGER
        pipelinechannel--lora_targets:
          parameterType: STRING
        pipelinechannel--lr_schedule:
          parameterType: STRING
        pipelinechannel--max_forgetting:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--max_grad_norm:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--max_length:
          parameterType: STRING
        pipelinechannel--max_new_tokens:
          parameterType: STRING
        pipelinechannel--max_restarts:
          parameterType: NUMBER_INTEGER
        pipelinechannel--max_steps:
          parameterType: STRING
        pipelinechannel--memory:
          parameterType: STRING
        pipelinechannel--method:
          parameterType: STRING
        pipelinechannel--micro_batch_tokens:
          parameterType: STRING
        pipelinechannel--min_delta:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--min_improvement:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--mlflow_experiment:
          parameterType: STRING
        pipelinechannel--mlflow_secret:
          parameterType: STRING
        pipelinechannel--mlflow_uri:
          parameterType: STRING
        pipelinechannel--model:
          parameterType: STRING
        pipelinechannel--momentum:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--name:
          parameterType: STRING
        pipelinechannel--node_selector:
          parameterType: STRING
        pipelinechannel--num_nodes:
          parameterType: NUMBER_INTEGER
        pipelinechannel--on_bad_row:
          parameterType: STRING
        pipelinechannel--optimizer:
          parameterType: STRING
        pipelinechannel--orphan_minutes:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--output:
          parameterType: STRING
        pipelinechannel--parallelism:
          parameterType: STRING
        pipelinechannel--patience:
          parameterType: NUMBER_INTEGER
        pipelinechannel--pod_patch:
          parameterType: STRING
        pipelinechannel--priority_class:
          parameterType: STRING
        pipelinechannel--procs_per_node:
          parameterType: STRING
        pipelinechannel--prompt_column:
          parameterType: STRING
        pipelinechannel--prompt_template:
          parameterType: STRING
        pipelinechannel--publish:
          parameterType: BOOLEAN
        pipelinechannel--publish_public:
          parameterType: BOOLEAN
        pipelinechannel--publish_to:
          parameterType: STRING
        pipelinechannel--pvc_name:
          parameterType: STRING
        pipelinechannel--queue:
          parameterType: STRING
        pipelinechannel--response_column:
          parameterType: STRING
        pipelinechannel--response_template:
          parameterType: STRING
        pipelinechannel--s3_endpoint:
          parameterType: STRING
        pipelinechannel--s3_region:
          parameterType: STRING
        pipelinechannel--s3_secret:
          parameterType: STRING
        pipelinechannel--seed:
          parameterType: NUMBER_INTEGER
        pipelinechannel--serve_account:
          parameterType: STRING
        pipelinechannel--serve_as:
          parameterType: STRING
        pipelinechannel--serve_gpus:
          parameterType: NUMBER_INTEGER
        pipelinechannel--serve_memory:
          parameterType: STRING
        pipelinechannel--serve_minutes:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--service_account:
          parameterType: STRING
        pipelinechannel--shard_count:
          parameterType: NUMBER_INTEGER
        pipelinechannel--sheet:
          parameterType: STRING
        pipelinechannel--shm_size:
          parameterType: STRING
        pipelinechannel--stall_minutes:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--start_minutes:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--stop_seconds:
          parameterType: NUMBER_INTEGER
        pipelinechannel--system_prompt:
          parameterType: STRING
        pipelinechannel--text_column:
          parameterType: STRING
        pipelinechannel--text_unit:
          parameterType: STRING
        pipelinechannel--tolerations:
          parameterType: STRING
        pipelinechannel--training_runtime:
          parameterType: STRING
        pipelinechannel--trust_remote_code:
          parameterType: BOOLEAN
        pipelinechannel--warmup_steps:
          parameterType: STRING
        pipelinechannel--weight_decay:
          parameterType: NUMBER_DOUBLE
  comp-for-loop-2:
    dag:
      tasks:
        prepare-dataset:
          cachingOptions: {}
          componentRef:
            name: comp-prepare-dataset
          inputs:
            parameters:
              chat_template:
                componentInputParameter: pipelinechannel--chat_template
              dataset:
                componentInputParameter: pipelinechannel--dataset
              encoding:
                componentInputParameter: pipelinechannel--encoding
              eval_dataset:
                componentInputParameter: pipelinechannel--eval_dataset
              eval_fraction:
                componentInputParameter: pipelinechannel--eval_fraction
              header:
                componentInputParameter: pipelinechannel--header
              max_length:
                componentInputParameter: pipelinechannel--max_length
              model:
                componentInputParameter: pipelinechannel--model
              on_bad_row:
                componentInputParameter: pipelinechannel--on_bad_row
              prompt_column:
                componentInputParameter: pipelinechannel--prompt_column
              prompt_template:
                componentInputParameter: pipelinechannel--prompt_template
              pvc_name:
                componentInputParameter: pipelinechannel--pvc_name
              response_column:
                componentInputParameter: pipelinechannel--response_column
              response_template:
                componentInputParameter: pipelinechannel--response_template
              s3_endpoint:
                componentInputParameter: pipelinechannel--s3_endpoint
              s3_region:
                componentInputParameter: pipelinechannel--s3_region
              shard_count:
                componentInputParameter: pipelinechannel--shard_count
              shard_index:
                componentInputParameter: pipelinechannel--list-shards-Output-loop-item
              sheet:
                componentInputParameter: pipelinechannel--sheet
              system_prompt:
                componentInputParameter: pipelinechannel--system_prompt
              text_column:
                componentInputParameter: pipelinechannel--text_column
              text_unit:
                componentInputParameter: pipelinechannel--text_unit
          taskInfo:
            name: prepare-dataset
    inputDefinitions:
      parameters:
        pipelinechannel--chat_template:
          parameterType: STRING
        pipelinechannel--dataset:
          parameterType: STRING
        pipelinechannel--encoding:
          parameterType: STRING
        pipelinechannel--eval_dataset:
          parameterType: STRING
        pipelinechannel--eval_fraction:
          parameterType: NUMBER_DOUBLE
        pipelinechannel--header:
          parameterType: STRING
        pipelinechannel--list-shards-Output:
          parameterType: LIST
        pipelinechannel--list-shards-Output-loop-item:
          parameterType: NUMBER_INTEGER
        pipelinechannel--max_length:
          parameterType: STRING
        pipelinechannel--model:
          parameterType: STRING
        pipelinechannel--on_bad_row:
          parameterType: STRING
        pipelinechannel--prompt_column:
          parameterType: STRING
        pipelinechannel--prompt_template:
          parameterType: STRING
        pipelinechannel--pvc_name:
          parameterType: STRING
        pipelinechannel--response_column:
          parameterType: STRING
        pipelinechannel--response_template:
          parameterType: STRING
        pipelinechannel--s3_endpoint:
          parameterType: STRING
        pipelinechannel--s3_region:
          parameterType: STRING
        pipelinechannel--shard_count:
          parameterType: NUMBER_INTEGER
        pipelinechannel--sheet:
          parameterType: STRING
        pipelinechannel--system_prompt:
          parameterType: STRING
        pipelinechannel--text_column:
          parameterType: STRING
        pipelinechannel--text_unit:
          parameterType: STRING
  comp-gate:
    executorLabel: exec-gate
    inputDefinitions:
      parameters:
        annotations:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        compare_published:
          defaultValue: true
          description: 'Reject a model that is worse than the published one: true
            or false.'
          isOptional: true
          parameterType: BOOLEAN
        cpu:
          defaultValue: ''
          description: CPUs that each pod requests, such as 8 or 500m.
          isOptional: true
          parameterType: STRING
        data:
          description: The output of prepare_dataset, or of tune.
          parameterType: STRING
        deadline_hours:
          defaultValue: 72.0
          description: End the job after this long. The next run resumes it.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        env:
          defaultValue: ''
          description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
            with commas between, or as JSON.
          isOptional: true
          parameterType: STRING
        evaluation:
          description: The output of evaluate.
          parameterType: STRING
        extra_metrics:
          defaultValue: ''
          description: More metrics of those forms, to report for the run and its
            trials.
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
          defaultValue: loss
          description: 'What that comparison is by: loss, exact_match, or module:function
            (min:module:function if lower is better). It must also beat the base.'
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
        guard_dataset:
          defaultValue: ''
          description: Rows of other skills, which the model must not forget.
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
        job_kind:
          defaultValue: auto
          description: 'What runs the processes. job is an Indexed Job, which needs
            no operator; local is the step''s own pod or machine. auto: the first
            that the cluster can run. One of: auto, trainjob, pytorchjob, mpijob,
            job, local.'
          isOptional: true
          parameterType: STRING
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
        max_forgetting:
          defaultValue: 0.05
          description: Relative rise in loss on guard_dataset, over the base's, that
            is tolerated.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        max_restarts:
          defaultValue: 3.0
          description: Restarts after a lost pod or a stall. Never after bad input.
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          defaultValue: ''
          description: Memory of each pod, such as 64Gi.
          isOptional: true
          parameterType: STRING
        model:
          description: The output of download_model.
          parameterType: STRING
        name:
          description: The line of versions to compare with and publish into.
          parameterType: STRING
        node_selector:
          defaultValue: ''
          description: Labels that a node must have. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        num_nodes:
          defaultValue: 1.0
          description: Pods that train together.
          isOptional: true
          parameterType: NUMBER_INTEGER
        orphan_minutes:
          defaultValue: 10.0
          description: A job that no step has followed for so long saves and stops
            by itself.
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
        run_id:
          defaultValue: ''
          description: What labels this run's jobs. A call from Python fills it in.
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
        service_account:
          defaultValue: ''
          description: The pods' ServiceAccount. They need no rights.
          isOptional: true
          parameterType: STRING
        shm_size:
          defaultValue: 8Gi
          description: Size of /dev/shm, through which a node's GPUs talk.
          isOptional: true
          parameterType: STRING
        stall_minutes:
          defaultValue: 30.0
          description: Restart a running job that makes no progress for so long.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        start_minutes:
          defaultValue: 60.0
          description: Give up on pods that have not started by then, apart from time
            in a queue.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        stop_seconds:
          defaultValue: 120.0
          description: Time that a job gets to save before it is killed.
          isOptional: true
          parameterType: NUMBER_INTEGER
        tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
          isOptional: true
          parameterType: STRING
        training:
          description: The output of train or tune.
          parameterType: STRING
        training_runtime:
          defaultValue: kfp-finetune
          description: The TrainingRuntime of a TrainJob.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        gate:
          description: The folder with gate.json, from which report gives the verdict.
          parameterType: STRING
  comp-list-shards:
    executorLabel: exec-list-shards
    inputDefinitions:
      parameters:
        shard_count:
          defaultValue: 1.0
          description: Steps that tokenise the data side by side. Each uses all of
            its cores.
          isOptional: true
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      parameters:
        Output:
          description: From 0 to below shard_count.
          parameterType: LIST
  comp-prepare-dataset:
    executorLabel: exec-prepare-dataset
    inputDefinitions:
      parameters:
        chat_template:
          defaultValue: model
          description: 'The model''s own template, or ours, which can write tools
            and system messages. One of: model, default.'
          isOptional: true
          parameterType: STRING
        dataset:
          description: The output of download_dataset, or any dataset location.
          parameterType: STRING
        encoding:
          defaultValue: ''
          description: 'Of text files, such as cp1250. Empty: Unicode or Windows-1252.'
          isOptional: true
          parameterType: STRING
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
        header:
          defaultValue: auto
          description: 'Whether a table has a header: true or false. Without one,
            its columns are 1, 2 and so on.'
          isOptional: true
          parameterType: STRING
        max_length:
          defaultValue: auto
          description: 'Most tokens in a row. auto: the longest row, up to the model''s
            context.'
          isOptional: true
          parameterType: STRING
        model:
          description: The output of download_model, or any model location.
          parameterType: STRING
        on_bad_row:
          defaultValue: fail
          description: 'Stop at an unusable row, or drop and count it. One of: fail,
            skip.'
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
            {body}.'
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        response_column:
          defaultValue: ''
          description: The column with the answer to learn. Goes with prompt_column.
          isOptional: true
          parameterType: STRING
        response_template:
          defaultValue: ''
          description: In place of response_column, text with columns in braces.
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
        shard_count:
          defaultValue: 1.0
          description: Steps that tokenise the data side by side. Each uses all of
            its cores.
          isOptional: true
          parameterType: NUMBER_INTEGER
        shard_index:
          defaultValue: -1.0
          description: 'Tokenise only this share of shard_count, from 0. -1: all rows,
            joining

            the shares that exist.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        sheet:
          defaultValue: ''
          description: The sheet of an xlsx file that has several.
          isOptional: true
          parameterType: STRING
        system_prompt:
          defaultValue: ''
          description: A system message for every conversation, put before a row's
            own.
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
            it has any. One of: auto, paragraph, line, file.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
          description: Counts of rows.
      parameters:
        data:
          description: The folder of the training and held-out shards, with report.json.
            Empty for a share.
          parameterType: STRING
  comp-prepare-dataset-2:
    executorLabel: exec-prepare-dataset-2
    inputDefinitions:
      parameters:
        chat_template:
          defaultValue: model
          description: 'The model''s own template, or ours, which can write tools
            and system messages. One of: model, default.'
          isOptional: true
          parameterType: STRING
        dataset:
          description: The output of download_dataset, or any dataset location.
          parameterType: STRING
        encoding:
          defaultValue: ''
          description: 'Of text files, such as cp1250. Empty: Unicode or Windows-1252.'
          isOptional: true
          parameterType: STRING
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
        header:
          defaultValue: auto
          description: 'Whether a table has a header: true or false. Without one,
            its columns are 1, 2 and so on.'
          isOptional: true
          parameterType: STRING
        max_length:
          defaultValue: auto
          description: 'Most tokens in a row. auto: the longest row, up to the model''s
            context.'
          isOptional: true
          parameterType: STRING
        model:
          description: The output of download_model, or any model location.
          parameterType: STRING
        on_bad_row:
          defaultValue: fail
          description: 'Stop at an unusable row, or drop and count it. One of: fail,
            skip.'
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
            {body}.'
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        response_column:
          defaultValue: ''
          description: The column with the answer to learn. Goes with prompt_column.
          isOptional: true
          parameterType: STRING
        response_template:
          defaultValue: ''
          description: In place of response_column, text with columns in braces.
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
        shard_count:
          defaultValue: 1.0
          description: Steps that tokenise the data side by side. Each uses all of
            its cores.
          isOptional: true
          parameterType: NUMBER_INTEGER
        shard_index:
          defaultValue: -1.0
          description: 'Tokenise only this share of shard_count, from 0. -1: all rows,
            joining

            the shares that exist.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        sheet:
          defaultValue: ''
          description: The sheet of an xlsx file that has several.
          isOptional: true
          parameterType: STRING
        system_prompt:
          defaultValue: ''
          description: A system message for every conversation, put before a row's
            own.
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
            it has any. One of: auto, paragraph, line, file.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
          description: Counts of rows.
      parameters:
        data:
          description: The folder of the training and held-out shards, with report.json.
            Empty for a share.
          parameterType: STRING
  comp-prepare-shards:
    dag:
      tasks:
        condition-1:
          componentRef:
            name: comp-condition-1
          inputs:
            parameters:
              pipelinechannel--chat_template:
                componentInputParameter: chat_template
              pipelinechannel--dataset:
                componentInputParameter: dataset
              pipelinechannel--encoding:
                componentInputParameter: encoding
              pipelinechannel--eval_dataset:
                componentInputParameter: eval_dataset
              pipelinechannel--eval_fraction:
                componentInputParameter: eval_fraction
              pipelinechannel--header:
                componentInputParameter: header
              pipelinechannel--max_length:
                componentInputParameter: max_length
              pipelinechannel--model:
                componentInputParameter: model
              pipelinechannel--on_bad_row:
                componentInputParameter: on_bad_row
              pipelinechannel--prompt_column:
                componentInputParameter: prompt_column
              pipelinechannel--prompt_template:
                componentInputParameter: prompt_template
              pipelinechannel--pvc_name:
                componentInputParameter: pvc_name
              pipelinechannel--response_column:
                componentInputParameter: response_column
              pipelinechannel--response_template:
                componentInputParameter: response_template
              pipelinechannel--s3_endpoint:
                componentInputParameter: s3_endpoint
              pipelinechannel--s3_region:
                componentInputParameter: s3_region
              pipelinechannel--shard_count:
                componentInputParameter: shard_count
              pipelinechannel--sheet:
                componentInputParameter: sheet
              pipelinechannel--system_prompt:
                componentInputParameter: system_prompt
              pipelinechannel--text_column:
                componentInputParameter: text_column
              pipelinechannel--text_unit:
                componentInputParameter: text_unit
          taskInfo:
            name: condition-1
          triggerPolicy:
            condition: int(inputs.parameter_values['pipelinechannel--shard_count'])
              > 1
    inputDefinitions:
      parameters:
        chat_template:
          defaultValue: model
          description: 'The model''s own template, or ours, which can write tools
            and system messages. One of: model, default.'
          isOptional: true
          parameterType: STRING
        dataset:
          description: 'The rows to learn from, as CSV, JSON, Parquet, xlsx or text:
            s3://bucket/key, hf://org/name[@revision], pvc://claim/path, a file, a
            folder or a glob.'
          parameterType: STRING
        encoding:
          defaultValue: ''
          description: 'Of text files, such as cp1250. Empty: Unicode or Windows-1252.'
          isOptional: true
          parameterType: STRING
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
        header:
          defaultValue: auto
          description: 'Whether a table has a header: true or false. Without one,
            its columns are 1, 2 and so on.'
          isOptional: true
          parameterType: STRING
        max_length:
          defaultValue: auto
          description: 'Most tokens in a row. auto: the longest row, up to the model''s
            context.'
          isOptional: true
          parameterType: STRING
        model:
          description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
            pvc://claim/path or a folder.'
          parameterType: STRING
        on_bad_row:
          defaultValue: fail
          description: 'Stop at an unusable row, or drop and count it. One of: fail,
            skip.'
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
            {body}.'
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        response_column:
          defaultValue: ''
          description: The column with the answer to learn. Goes with prompt_column.
          isOptional: true
          parameterType: STRING
        response_template:
          defaultValue: ''
          description: In place of response_column, text with columns in braces.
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
        shard_count:
          defaultValue: 1.0
          description: Steps that tokenise the data side by side. Each uses all of
            its cores.
          isOptional: true
          parameterType: NUMBER_INTEGER
        sheet:
          defaultValue: ''
          description: The sheet of an xlsx file that has several.
          isOptional: true
          parameterType: STRING
        system_prompt:
          defaultValue: ''
          description: A system message for every conversation, put before a row's
            own.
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
            it has any. One of: auto, paragraph, line, file.'
          isOptional: true
          parameterType: STRING
  comp-publish:
    executorLabel: exec-publish
    inputDefinitions:
      parameters:
        annotations:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        cpu:
          defaultValue: ''
          description: CPUs that each pod requests, such as 8 or 500m.
          isOptional: true
          parameterType: STRING
        deadline_hours:
          defaultValue: 72.0
          description: End the job after this long. The next run resumes it.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        env:
          defaultValue: ''
          description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
            with commas between, or as JSON.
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
        max_restarts:
          defaultValue: 3.0
          description: Restarts after a lost pod or a stall. Never after bad input.
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          defaultValue: ''
          description: Memory of each pod, such as 64Gi.
          isOptional: true
          parameterType: STRING
        node_selector:
          defaultValue: ''
          description: Labels that a node must have. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        num_nodes:
          defaultValue: 1.0
          description: Pods that train together.
          isOptional: true
          parameterType: NUMBER_INTEGER
        orphan_minutes:
          defaultValue: 10.0
          description: A job that no step has followed for so long saves and stops
            by itself.
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
        publish:
          defaultValue: true
          description: 'Make an accepted model the current version: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        publish_public:
          defaultValue: false
          description: 'Make a new Hub repository public: true or false.'
          isOptional: true
          parameterType: BOOLEAN
        publish_to:
          defaultValue: ''
          description: Also copy each version to s3://bucket/prefix or hf://org/name.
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
        report:
          description: The output of report, which was given a gate.
          parameterType: STRING
        run_id:
          defaultValue: ''
          description: What labels this run's jobs. A call from Python fills it in.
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
        service_account:
          defaultValue: ''
          description: The pods' ServiceAccount. They need no rights.
          isOptional: true
          parameterType: STRING
        shm_size:
          defaultValue: 8Gi
          description: Size of /dev/shm, through which a node's GPUs talk.
          isOptional: true
          parameterType: STRING
        stall_minutes:
          defaultValue: 30.0
          description: Restart a running job that makes no progress for so long.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        start_minutes:
          defaultValue: 60.0
          description: Give up on pods that have not started by then, apart from time
            in a queue.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        stop_seconds:
          defaultValue: 120.0
          description: Time that a job gets to save before it is killed.
          isOptional: true
          parameterType: NUMBER_INTEGER
        tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
          isOptional: true
          parameterType: STRING
        training_runtime:
          defaultValue: kfp-finetune
          description: The TrainingRuntime of a TrainJob.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        model:
          description: The folder of the run's version. Empty if it has none.
          parameterType: STRING
        report:
          description: The report with the version in it, for deliver.
          parameterType: STRING
  comp-report:
    executorLabel: exec-report
    inputDefinitions:
      parameters:
        evaluation:
          description: The output of evaluate.
          parameterType: STRING
        gate:
          defaultValue: ''
          description: 'The output of gate. Empty: compare only with the base model.'
          isOptional: true
          parameterType: STRING
        min_improvement:
          defaultValue: 0.0
          description: 'Relative drop in held-out loss below which the run is rejected
            (0.05 is 5 percent). 0: any drop will do.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        run_settings:
          defaultValue: '{}'
          description: A JSON object of further settings to list, such as check_settings
            gives.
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
        training:
          description: The output of train.
          parameterType: STRING
        trials:
          defaultValue: ''
          description: The output search of tune, to show its trials.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        html:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
          description: The page, for the Visualizations tab.
      parameters:
        report:
          description: The folder with result.json and report.html.
          parameterType: STRING
  comp-serve:
    executorLabel: exec-serve
    inputDefinitions:
      parameters:
        name:
          description: The line of versions.
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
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
        serve_account:
          defaultValue: ''
          description: Its ServiceAccount, which for a bucket holds the credentials.
          isOptional: true
          parameterType: STRING
        serve_as:
          defaultValue: ''
          description: A KServe InferenceService to point at the current version.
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
    outputDefinitions:
      parameters:
        url:
          description: Where it answers. Empty if it is not waited for.
          parameterType: STRING
  comp-train:
    executorLabel: exec-train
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
        annotations:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        backend:
          defaultValue: auto
          description: 'What builds the network. auto: torchtune if it can do so exactly.
            One of: auto, torchtune, transformers.'
          isOptional: true
          parameterType: STRING
        batch_size:
          defaultValue: 8.0
          description: Rows per optimiser step, over all processes.
          isOptional: true
          parameterType: NUMBER_INTEGER
        checkpoint_steps:
          defaultValue: auto
          description: 'Optimiser steps between checkpoints; one also follows every
            evaluation. auto: every 10 minutes.'
          isOptional: true
          parameterType: STRING
        compile:
          defaultValue: true
          description: 'On a GPU, use FlexAttention and torch.compile if they pass
            a check at the start: true or false.'
          isOptional: true
          parameterType: BOOLEAN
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
        data:
          description: The output of prepare_dataset.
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
            a GPU that has it, otherwise fp32. One of: auto, bf16, fp32.'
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
        eval_steps:
          defaultValue: auto
          description: 'Optimiser steps between evaluations. auto: 4 to 20 evaluations
            in the run.'
          isOptional: true
          parameterType: STRING
        export:
          defaultValue: both
          description: 'Write the merged model, the adapter, or all the method has.
            One of: both, merged, adapter.'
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
          description: A PEFT adapter to continue from, at any model location. It
            keeps its shape; under method=full it is merged in first.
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
          description: 'Peak learning rate. auto: 2e-4 for an adapter, 2e-5 for full.'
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
          description: 'Linear layers to adapt: all, or names such as q_proj,v_proj.'
          isOptional: true
          parameterType: STRING
        lr_schedule:
          defaultValue: cosine
          description: 'How the learning rate falls after its warm-up. One of: cosine,
            linear, constant.'
          isOptional: true
          parameterType: STRING
        max_grad_norm:
          defaultValue: 1.0
          description: 'Gradients are clipped to this norm. 0: never.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
          description: The drop in held-out loss that counts as progress.
          isOptional: true
          parameterType: NUMBER_DOUBLE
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
          description: The output of download_model, or any model location.
          parameterType: STRING
        momentum:
          defaultValue: 0.0
          description: Momentum of SGD.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        node_selector:
          defaultValue: ''
          description: Labels that a node must have. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        num_nodes:
          defaultValue: 1.0
          description: Pods that train together.
          isOptional: true
          parameterType: NUMBER_INTEGER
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
          description: 'A folder to append metrics.jsonl to while training. Empty:
            none.'
          isOptional: true
          parameterType: STRING
        parallelism:
          defaultValue: auto
          description: 'ddp gives every process the whole model, fsdp a shard. auto:
            ddp if it fits. One of: auto, ddp, fsdp.'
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
        run_id:
          defaultValue: ''
          description: What labels this run's jobs. A call from Python fills it in.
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
        seed:
          defaultValue: 0.0
          description: Seed of the row order and the adapter's start.
          isOptional: true
          parameterType: NUMBER_INTEGER
        service_account:
          defaultValue: ''
          description: The pods' ServiceAccount. They need no rights.
          isOptional: true
          parameterType: STRING
        shm_size:
          defaultValue: 8Gi
          description: Size of /dev/shm, through which a node's GPUs talk.
          isOptional: true
          parameterType: STRING
        stall_minutes:
          defaultValue: 30.0
          description: Restart a running job that makes no progress for so long.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        start_minutes:
          defaultValue: 60.0
          description: Give up on pods that have not started by then, apart from time
            in a queue.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        stop_seconds:
          defaultValue: 120.0
          description: Time that a job gets to save before it is killed.
          isOptional: true
          parameterType: NUMBER_INTEGER
        tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
          isOptional: true
          parameterType: STRING
        training_runtime:
          defaultValue: kfp-finetune
          description: The TrainingRuntime of a TrainJob.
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
        training:
          description: The folder with model/, adapter/, metrics.jsonl and training.json.
          parameterType: STRING
        tuned_model:
          description: 'The merged model, or the adapter under export=adapter. Empty
            if no

            checkpoint beat the base model.'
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
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef check_settings(\n    model: str,\n    dataset: str,\n    eval_dataset:\
          \ str = '',\n    dataset_subset: str = '',\n    dataset_split: str = 'train',\n\
          \    eval_subset: str = '',\n    eval_split: str = '',\n    prompt_column:\
          \ str = '',\n    response_column: str = '',\n    prompt_template: str =\
          \ '',\n    response_template: str = '',\n    text_column: str = '',\n  \
          \  system_prompt: str = '',\n    chat_template: str = 'model',\n    on_bad_row:\
          \ str = 'fail',\n    max_length: str = 'auto',\n    eval_fraction: float\
          \ = 0.05,\n    encoding: str = '',\n    header: str = 'auto',\n    sheet:\
          \ str = '',\n    text_unit: str = 'auto',\n    generate_samples: int = 32,\n\
          \    max_new_tokens: str = 'auto',\n    method: str = 'lora',\n    init_adapter:\
          \ str = '',\n    lora_rank: int = 16,\n    lora_alpha: str = 'auto',\n \
          \   lora_dropout: float = 0.0,\n    lora_targets: str = 'all',\n    export:\
          \ str = 'both',\n    learning_rate: str = 'auto',\n    epochs: int = 3,\n\
          \    max_steps: str = 'auto',\n    batch_size: int = 8,\n    seed: int =\
          \ 0,\n    optimizer: str = 'adamw',\n    lr_schedule: str = 'cosine',\n\
          \    warmup_steps: str = 'auto',\n    max_grad_norm: float = 1.0,\n    weight_decay:\
          \ float = 0.0,\n    adam_beta1: float = 0.9,\n    adam_beta2: float = 0.999,\n\
          \    adam_epsilon: float = 1e-08,\n    momentum: float = 0.0,\n    eval_steps:\
          \ str = 'auto',\n    patience: int = 3,\n    min_delta: float = 0.0,\n \
          \   checkpoint_steps: str = 'auto',\n    backend: str = 'auto',\n    trust_remote_code:\
          \ bool = False,\n    dtype: str = 'auto',\n    micro_batch_tokens: str =\
          \ 'auto',\n    device_memory: str = 'auto',\n    compile: bool = True,\n\
          \    parallelism: str = 'auto',\n    activation_checkpointing: str = 'auto',\n\
          \    cpu_offload: str = 'auto',\n    search: str = '',\n    algorithm: str\
          \ = 'tpe',\n    objective: str = 'loss',\n    max_trials: int = 10,\n  \
          \  parallel_trials: int = 1,\n    max_failed_trials: int = 3,\n    stop_trials:\
          \ bool = True,\n    trial_steps: str = 'auto',\n    retrain: bool = False,\n\
          \    search_engine: str = 'auto',\n    name: str = '',\n    min_improvement:\
          \ float = 0.0,\n    compare_published: bool = True,\n    gate_metric: str\
          \ = 'loss',\n    extra_metrics: str = '',\n    guard_dataset: str = '',\n\
          \    max_forgetting: float = 0.05,\n    shard_count: int = 1,\n    output:\
          \ str = '',\n    publish: bool = True,\n    keep_versions: int = 5,\n  \
          \  publish_to: str = '',\n    publish_public: bool = False,\n    serve_as:\
          \ str = '',\n    serve_gpus: int = 1,\n    serve_memory: str = '24Gi',\n\
          \    serve_account: str = '',\n    serve_minutes: float = 30.0,\n    mlflow_uri:\
          \ str = '',\n    mlflow_experiment: str = 'kfp-finetune',\n    mlflow_secret:\
          \ str = 'kfp-finetune-mlflow',\n    pvc_name: str = 'kfp-finetune',\n  \
          \  s3_endpoint: str = '',\n    s3_region: str = '',\n    hf_secret: str\
          \ = 'kfp-finetune-hf',\n    s3_secret: str = 'kfp-finetune-s3',\n    launcher:\
          \ str = 'torchrun',\n    num_nodes: int = 1,\n    gpus_per_node: str = 'auto',\n\
          \    procs_per_node: str = 'auto',\n    job_kind: str = 'auto',\n    image:\
          \ str = '',\n    cpu: str = '',\n    memory: str = '',\n    shm_size: str\
          \ = '8Gi',\n    gpu_resource: str = 'nvidia.com/gpu',\n    extra_resources:\
          \ str = '',\n    image_pull_secrets: str = '',\n    node_selector: str =\
          \ '',\n    tolerations: str = '',\n    service_account: str = '',\n    labels:\
          \ str = '',\n    annotations: str = '',\n    env: str = '',\n    priority_class:\
          \ str = '',\n    fs_group: str = 'auto',\n    queue: str = '',\n    training_runtime:\
          \ str = 'kfp-finetune',\n    pod_patch: str = '',\n    max_restarts: int\
          \ = 3,\n    stall_minutes: float = 30.0,\n    start_minutes: float = 60.0,\n\
          \    orphan_minutes: float = 10.0,\n    deadline_hours: float = 72.0,\n\
          \    stop_seconds: int = 120,\n) -> NamedTuple(\"Outputs\", [('output',\
          \ str), ('run_settings', str), ('name', str)]):\n    arguments = dict(locals())\n\
          \    from kfp_finetune.components import run_step\n\n    return run_step('check_settings',\
          \ arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-clean-up:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - clean_up
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef clean_up(\n    run_id: str = '',\n) -> NamedTuple(\"Outputs\"\
          , [('deleted', str)]):\n    arguments = dict(locals())\n    from kfp_finetune.components\
          \ import run_step\n\n    return run_step('clean_up', arguments)\n\n"
        image: kfp-finetune:0.1.0
    exec-deliver:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - deliver
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef deliver(\n    training: str,\n    report: str,\n    output: str,\n\
          \    pvc_name: str = 'kfp-finetune',\n    s3_endpoint: str = '',\n    s3_region:\
          \ str = '',\n) -> NamedTuple(\"Outputs\", [('output', str)]):\n    arguments\
          \ = dict(locals())\n    from kfp_finetune.components import run_step\n\n\
          \    return run_step('deliver', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-download-dataset:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - download_dataset
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef download_dataset(\n    dataset: str,\n    eval_dataset: str =\
          \ '',\n    dataset_subset: str = '',\n    dataset_split: str = 'train',\n\
          \    eval_subset: str = '',\n    eval_split: str = '',\n    pvc_name: str\
          \ = 'kfp-finetune',\n    s3_endpoint: str = '',\n    s3_region: str = '',\n\
          ) -> NamedTuple(\"Outputs\", [('dataset', str), ('eval_dataset', str)]):\n\
          \    arguments = dict(locals())\n    from kfp_finetune.components import\
          \ run_step\n\n    return run_step('download_dataset', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-download-model:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - download_model
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef download_model(\n    model: str,\n    pvc_name: str = 'kfp-finetune',\n\
          \    s3_endpoint: str = '',\n    s3_region: str = '',\n    only_if_trainable:\
          \ bool = False,\n    backend: str = 'auto',\n    trust_remote_code: bool\
          \ = False,\n) -> NamedTuple(\"Outputs\", [('model', str)]):\n    arguments\
          \ = dict(locals())\n    from kfp_finetune.components import run_step\n\n\
          \    return run_step('download_model', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate(\n    model: str,\n    tuned_model: str,\n    data:\
          \ str,\n    metrics: dsl.Output[dsl.Metrics],\n    generate_samples: int\
          \ = 32,\n    max_new_tokens: str = 'auto',\n    backend: str = 'auto',\n\
          \    trust_remote_code: bool = False,\n    dtype: str = 'auto',\n    micro_batch_tokens:\
          \ str = 'auto',\n    device_memory: str = 'auto',\n    compile: bool = True,\n\
          \    parallelism: str = 'auto',\n    activation_checkpointing: str = 'auto',\n\
          \    cpu_offload: str = 'auto',\n    launcher: str = 'torchrun',\n    num_nodes:\
          \ int = 1,\n    gpus_per_node: str = 'auto',\n    procs_per_node: str =\
          \ 'auto',\n    job_kind: str = 'auto',\n    image: str = '',\n    cpu: str\
          \ = '',\n    memory: str = '',\n    shm_size: str = '8Gi',\n    gpu_resource:\
          \ str = 'nvidia.com/gpu',\n    extra_resources: str = '',\n    image_pull_secrets:\
          \ str = '',\n    node_selector: str = '',\n    tolerations: str = '',\n\
          \    service_account: str = '',\n    labels: str = '',\n    annotations:\
          \ str = '',\n    env: str = '',\n    priority_class: str = '',\n    fs_group:\
          \ str = 'auto',\n    queue: str = '',\n    training_runtime: str = 'kfp-finetune',\n\
          \    pod_patch: str = '',\n    max_restarts: int = 3,\n    stall_minutes:\
          \ float = 30.0,\n    start_minutes: float = 60.0,\n    orphan_minutes: float\
          \ = 10.0,\n    deadline_hours: float = 72.0,\n    stop_seconds: int = 120,\n\
          \    pvc_name: str = 'kfp-finetune',\n    s3_endpoint: str = '',\n    s3_region:\
          \ str = '',\n    run_id: str = '',\n) -> NamedTuple(\"Outputs\", [('evaluation',\
          \ str)]):\n    arguments = dict(locals())\n    from kfp_finetune.components\
          \ import run_step\n\n    return run_step('evaluate', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-gate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - gate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef gate(\n    model: str,\n    data: str,\n    training: str,\n\
          \    evaluation: str,\n    name: str,\n    compare_published: bool = True,\n\
          \    gate_metric: str = 'loss',\n    extra_metrics: str = '',\n    guard_dataset:\
          \ str = '',\n    max_forgetting: float = 0.05,\n    launcher: str = 'torchrun',\n\
          \    num_nodes: int = 1,\n    gpus_per_node: str = 'auto',\n    procs_per_node:\
          \ str = 'auto',\n    job_kind: str = 'auto',\n    image: str = '',\n   \
          \ cpu: str = '',\n    memory: str = '',\n    shm_size: str = '8Gi',\n  \
          \  gpu_resource: str = 'nvidia.com/gpu',\n    extra_resources: str = '',\n\
          \    image_pull_secrets: str = '',\n    node_selector: str = '',\n    tolerations:\
          \ str = '',\n    service_account: str = '',\n    labels: str = '',\n   \
          \ annotations: str = '',\n    env: str = '',\n    priority_class: str =\
          \ '',\n    fs_group: str = 'auto',\n    queue: str = '',\n    training_runtime:\
          \ str = 'kfp-finetune',\n    pod_patch: str = '',\n    max_restarts: int\
          \ = 3,\n    stall_minutes: float = 30.0,\n    start_minutes: float = 60.0,\n\
          \    orphan_minutes: float = 10.0,\n    deadline_hours: float = 72.0,\n\
          \    stop_seconds: int = 120,\n    pvc_name: str = 'kfp-finetune',\n   \
          \ s3_endpoint: str = '',\n    s3_region: str = '',\n    run_id: str = '',\n\
          ) -> NamedTuple(\"Outputs\", [('gate', str)]):\n    arguments = dict(locals())\n\
          \    from kfp_finetune.components import run_step\n\n    return run_step('gate',\
          \ arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-list-shards:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - list_shards
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef list_shards(\n    shard_count: int = 1,\n) -> NamedTuple(\"Outputs\"\
          , [('Output', list[int])]):\n    arguments = dict(locals())\n    from kfp_finetune.components\
          \ import run_step\n\n    return run_step('list_shards', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-prepare-dataset:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - prepare_dataset
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef prepare_dataset(\n    dataset: str,\n    model: str,\n    metrics:\
          \ dsl.Output[dsl.Metrics],\n    prompt_column: str = '',\n    response_column:\
          \ str = '',\n    prompt_template: str = '',\n    response_template: str\
          \ = '',\n    text_column: str = '',\n    system_prompt: str = '',\n    chat_template:\
          \ str = 'model',\n    on_bad_row: str = 'fail',\n    max_length: str = 'auto',\n\
          \    eval_fraction: float = 0.05,\n    encoding: str = '',\n    header:\
          \ str = 'auto',\n    sheet: str = '',\n    text_unit: str = 'auto',\n  \
          \  shard_count: int = 1,\n    pvc_name: str = 'kfp-finetune',\n    s3_endpoint:\
          \ str = '',\n    s3_region: str = '',\n    eval_dataset: str = '',\n   \
          \ shard_index: int = -1,\n) -> NamedTuple(\"Outputs\", [('data', str)]):\n\
          \    arguments = dict(locals())\n    from kfp_finetune.components import\
          \ run_step\n\n    return run_step('prepare_dataset', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-prepare-dataset-2:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - prepare_dataset
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef prepare_dataset(\n    dataset: str,\n    model: str,\n    metrics:\
          \ dsl.Output[dsl.Metrics],\n    prompt_column: str = '',\n    response_column:\
          \ str = '',\n    prompt_template: str = '',\n    response_template: str\
          \ = '',\n    text_column: str = '',\n    system_prompt: str = '',\n    chat_template:\
          \ str = 'model',\n    on_bad_row: str = 'fail',\n    max_length: str = 'auto',\n\
          \    eval_fraction: float = 0.05,\n    encoding: str = '',\n    header:\
          \ str = 'auto',\n    sheet: str = '',\n    text_unit: str = 'auto',\n  \
          \  shard_count: int = 1,\n    pvc_name: str = 'kfp-finetune',\n    s3_endpoint:\
          \ str = '',\n    s3_region: str = '',\n    eval_dataset: str = '',\n   \
          \ shard_index: int = -1,\n) -> NamedTuple(\"Outputs\", [('data', str)]):\n\
          \    arguments = dict(locals())\n    from kfp_finetune.components import\
          \ run_step\n\n    return run_step('prepare_dataset', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-publish:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - publish
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef publish(\n    report: str,\n    publish: bool = True,\n    keep_versions:\
          \ int = 5,\n    publish_to: str = '',\n    publish_public: bool = False,\n\
          \    launcher: str = 'torchrun',\n    num_nodes: int = 1,\n    gpus_per_node:\
          \ str = 'auto',\n    procs_per_node: str = 'auto',\n    job_kind: str =\
          \ 'auto',\n    image: str = '',\n    cpu: str = '',\n    memory: str = '',\n\
          \    shm_size: str = '8Gi',\n    gpu_resource: str = 'nvidia.com/gpu',\n\
          \    extra_resources: str = '',\n    image_pull_secrets: str = '',\n   \
          \ node_selector: str = '',\n    tolerations: str = '',\n    service_account:\
          \ str = '',\n    labels: str = '',\n    annotations: str = '',\n    env:\
          \ str = '',\n    priority_class: str = '',\n    fs_group: str = 'auto',\n\
          \    queue: str = '',\n    training_runtime: str = 'kfp-finetune',\n   \
          \ pod_patch: str = '',\n    max_restarts: int = 3,\n    stall_minutes: float\
          \ = 30.0,\n    start_minutes: float = 60.0,\n    orphan_minutes: float =\
          \ 10.0,\n    deadline_hours: float = 72.0,\n    stop_seconds: int = 120,\n\
          \    pvc_name: str = 'kfp-finetune',\n    s3_endpoint: str = '',\n    s3_region:\
          \ str = '',\n    run_id: str = '',\n) -> NamedTuple(\"Outputs\", [('report',\
          \ str), ('model', str)]):\n    arguments = dict(locals())\n    from kfp_finetune.components\
          \ import run_step\n\n    return run_step('publish', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-report:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - report
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef report(\n    training: str,\n    evaluation: str,\n    html:\
          \ dsl.Output[dsl.HTML],\n    min_improvement: float = 0.0,\n    pvc_name:\
          \ str = 'kfp-finetune',\n    s3_endpoint: str = '',\n    s3_region: str\
          \ = '',\n    run_settings: str = '{}',\n    gate: str = '',\n    trials:\
          \ str = '',\n) -> NamedTuple(\"Outputs\", [('report', str)]):\n    arguments\
          \ = dict(locals())\n    from kfp_finetune.components import run_step\n\n\
          \    return run_step('report', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-serve:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - serve
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef serve(\n    name: str,\n    serve_as: str = '',\n    serve_gpus:\
          \ int = 1,\n    serve_memory: str = '24Gi',\n    serve_account: str = '',\n\
          \    serve_minutes: float = 30.0,\n    pvc_name: str = 'kfp-finetune',\n\
          \    s3_endpoint: str = '',\n    s3_region: str = '',\n) -> NamedTuple(\"\
          Outputs\", [('url', str)]):\n    arguments = dict(locals())\n    from kfp_finetune.components\
          \ import run_step\n\n    return run_step('serve', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef train(\n    model: str,\n    data: str,\n    method: str = 'lora',\n\
          \    init_adapter: str = '',\n    lora_rank: int = 16,\n    lora_alpha:\
          \ str = 'auto',\n    lora_dropout: float = 0.0,\n    lora_targets: str =\
          \ 'all',\n    export: str = 'both',\n    learning_rate: str = 'auto',\n\
          \    epochs: int = 3,\n    max_steps: str = 'auto',\n    batch_size: int\
          \ = 8,\n    seed: int = 0,\n    optimizer: str = 'adamw',\n    lr_schedule:\
          \ str = 'cosine',\n    warmup_steps: str = 'auto',\n    max_grad_norm: float\
          \ = 1.0,\n    weight_decay: float = 0.0,\n    adam_beta1: float = 0.9,\n\
          \    adam_beta2: float = 0.999,\n    adam_epsilon: float = 1e-08,\n    momentum:\
          \ float = 0.0,\n    eval_steps: str = 'auto',\n    patience: int = 3,\n\
          \    min_delta: float = 0.0,\n    checkpoint_steps: str = 'auto',\n    backend:\
          \ str = 'auto',\n    trust_remote_code: bool = False,\n    dtype: str =\
          \ 'auto',\n    micro_batch_tokens: str = 'auto',\n    device_memory: str\
          \ = 'auto',\n    compile: bool = True,\n    parallelism: str = 'auto',\n\
          \    activation_checkpointing: str = 'auto',\n    cpu_offload: str = 'auto',\n\
          \    launcher: str = 'torchrun',\n    num_nodes: int = 1,\n    gpus_per_node:\
          \ str = 'auto',\n    procs_per_node: str = 'auto',\n    job_kind: str =\
          \ 'auto',\n    image: str = '',\n    cpu: str = '',\n    memory: str = '',\n\
          \    shm_size: str = '8Gi',\n    gpu_resource: str = 'nvidia.com/gpu',\n\
          \    extra_resources: str = '',\n    image_pull_secrets: str = '',\n   \
          \ node_selector: str = '',\n    tolerations: str = '',\n    service_account:\
          \ str = '',\n    labels: str = '',\n    annotations: str = '',\n    env:\
          \ str = '',\n    priority_class: str = '',\n    fs_group: str = 'auto',\n\
          \    queue: str = '',\n    training_runtime: str = 'kfp-finetune',\n   \
          \ pod_patch: str = '',\n    max_restarts: int = 3,\n    stall_minutes: float\
          \ = 30.0,\n    start_minutes: float = 60.0,\n    orphan_minutes: float =\
          \ 10.0,\n    deadline_hours: float = 72.0,\n    stop_seconds: int = 120,\n\
          \    pvc_name: str = 'kfp-finetune',\n    s3_endpoint: str = '',\n    s3_region:\
          \ str = '',\n    mlflow_uri: str = '',\n    mlflow_experiment: str = 'kfp-finetune',\n\
          \    mlflow_secret: str = 'kfp-finetune-mlflow',\n    output: str = '',\n\
          \    run_id: str = '',\n) -> NamedTuple(\"Outputs\", [('training', str),\
          \ ('tuned_model', str)]):\n    arguments = dict(locals())\n    from kfp_finetune.components\
          \ import run_step\n\n    return run_step('train', arguments)\n\n"
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
pipelineInfo:
  description: Fine-tune a language model on a dataset, and publish it if it is better.
  name: finetune
root:
  dag:
    tasks:
      clean-up:
        cachingOptions: {}
        componentRef:
          name: comp-clean-up
        dependentTasks:
        - exit-handler-1
        inputs:
          parameters:
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
        taskInfo:
          name: clean-up
        triggerPolicy:
          strategy: ALL_UPSTREAM_TASKS_COMPLETED
      exit-handler-1:
        componentRef:
          name: comp-exit-handler-1
        inputs:
          parameters:
            pipelinechannel--activation_checkpointing:
              componentInputParameter: activation_checkpointing
            pipelinechannel--adam_beta1:
              componentInputParameter: adam_beta1
            pipelinechannel--adam_beta2:
              componentInputParameter: adam_beta2
            pipelinechannel--adam_epsilon:
              componentInputParameter: adam_epsilon
            pipelinechannel--annotations:
              componentInputParameter: annotations
            pipelinechannel--backend:
              componentInputParameter: backend
            pipelinechannel--batch_size:
              componentInputParameter: batch_size
            pipelinechannel--chat_template:
              componentInputParameter: chat_template
            pipelinechannel--checkpoint_steps:
              componentInputParameter: checkpoint_steps
            pipelinechannel--compare_published:
              componentInputParameter: compare_published
            pipelinechannel--compile:
              componentInputParameter: compile
            pipelinechannel--cpu:
              componentInputParameter: cpu
            pipelinechannel--cpu_offload:
              componentInputParameter: cpu_offload
            pipelinechannel--dataset:
              componentInputParameter: dataset
            pipelinechannel--dataset_split:
              componentInputParameter: dataset_split
            pipelinechannel--dataset_subset:
              componentInputParameter: dataset_subset
            pipelinechannel--deadline_hours:
              componentInputParameter: deadline_hours
            pipelinechannel--device_memory:
              componentInputParameter: device_memory
            pipelinechannel--dtype:
              componentInputParameter: dtype
            pipelinechannel--encoding:
              componentInputParameter: encoding
            pipelinechannel--env:
              componentInputParameter: env
            pipelinechannel--epochs:
              componentInputParameter: epochs
            pipelinechannel--eval_dataset:
              componentInputParameter: eval_dataset
            pipelinechannel--eval_fraction:
              componentInputParameter: eval_fraction
            pipelinechannel--eval_split:
              componentInputParameter: eval_split
            pipelinechannel--eval_steps:
              componentInputParameter: eval_steps
            pipelinechannel--eval_subset:
              componentInputParameter: eval_subset
            pipelinechannel--export:
              componentInputParameter: export
            pipelinechannel--extra_metrics:
              componentInputParameter: extra_metrics
            pipelinechannel--extra_resources:
              componentInputParameter: extra_resources
            pipelinechannel--fs_group:
              componentInputParameter: fs_group
            pipelinechannel--gate_metric:
              componentInputParameter: gate_metric
            pipelinechannel--generate_samples:
              componentInputParameter: generate_samples
            pipelinechannel--gpu_resource:
              componentInputParameter: gpu_resource
            pipelinechannel--gpus_per_node:
              componentInputParameter: gpus_per_node
            pipelinechannel--guard_dataset:
              componentInputParameter: guard_dataset
            pipelinechannel--header:
              componentInputParameter: header
            pipelinechannel--hf_secret:
              componentInputParameter: hf_secret
            pipelinechannel--image:
              componentInputParameter: image
            pipelinechannel--image_pull_secrets:
              componentInputParameter: image_pull_secrets
            pipelinechannel--init_adapter:
              componentInputParameter: init_adapter
            pipelinechannel--job_kind:
              componentInputParameter: job_kind
            pipelinechannel--keep_versions:
              componentInputParameter: keep_versions
            pipelinechannel--labels:
              componentInputParameter: labels
            pipelinechannel--launcher:
              componentInputParameter: launcher
            pipelinechannel--learning_rate:
              componentInputParameter: learning_rate
            pipelinechannel--lora_alpha:
              componentInputParameter: lora_alpha
            pipelinechannel--lora_dropout:
              componentInputParameter: lora_dropout
            pipelinechannel--lora_rank:
              componentInputParameter: lora_rank
            pipelinechannel--lora_targets:
              componentInputParameter: lora_targets
            pipelinechannel--lr_schedule:
              componentInputParameter: lr_schedule
            pipelinechannel--max_forgetting:
              componentInputParameter: max_forgetting
            pipelinechannel--max_grad_norm:
              componentInputParameter: max_grad_norm
            pipelinechannel--max_length:
              componentInputParameter: max_length
            pipelinechannel--max_new_tokens:
              componentInputParameter: max_new_tokens
            pipelinechannel--max_restarts:
              componentInputParameter: max_restarts
            pipelinechannel--max_steps:
              componentInputParameter: max_steps
            pipelinechannel--memory:
              componentInputParameter: memory
            pipelinechannel--method:
              componentInputParameter: method
            pipelinechannel--micro_batch_tokens:
              componentInputParameter: micro_batch_tokens
            pipelinechannel--min_delta:
              componentInputParameter: min_delta
            pipelinechannel--min_improvement:
              componentInputParameter: min_improvement
            pipelinechannel--mlflow_experiment:
              componentInputParameter: mlflow_experiment
            pipelinechannel--mlflow_secret:
              componentInputParameter: mlflow_secret
            pipelinechannel--mlflow_uri:
              componentInputParameter: mlflow_uri
            pipelinechannel--model:
              componentInputParameter: model
            pipelinechannel--momentum:
              componentInputParameter: momentum
            pipelinechannel--name:
              componentInputParameter: name
            pipelinechannel--node_selector:
              componentInputParameter: node_selector
            pipelinechannel--num_nodes:
              componentInputParameter: num_nodes
            pipelinechannel--on_bad_row:
              componentInputParameter: on_bad_row
            pipelinechannel--optimizer:
              componentInputParameter: optimizer
            pipelinechannel--orphan_minutes:
              componentInputParameter: orphan_minutes
            pipelinechannel--output:
              componentInputParameter: output
            pipelinechannel--parallelism:
              componentInputParameter: parallelism
            pipelinechannel--patience:
              componentInputParameter: patience
            pipelinechannel--pod_patch:
              componentInputParameter: pod_patch
            pipelinechannel--priority_class:
              componentInputParameter: priority_class
            pipelinechannel--procs_per_node:
              componentInputParameter: procs_per_node
            pipelinechannel--prompt_column:
              componentInputParameter: prompt_column
            pipelinechannel--prompt_template:
              componentInputParameter: prompt_template
            pipelinechannel--publish:
              componentInputParameter: publish
            pipelinechannel--publish_public:
              componentInputParameter: publish_public
            pipelinechannel--publish_to:
              componentInputParameter: publish_to
            pipelinechannel--pvc_name:
              componentInputParameter: pvc_name
            pipelinechannel--queue:
              componentInputParameter: queue
            pipelinechannel--response_column:
              componentInputParameter: response_column
            pipelinechannel--response_template:
              componentInputParameter: response_template
            pipelinechannel--s3_endpoint:
              componentInputParameter: s3_endpoint
            pipelinechannel--s3_region:
              componentInputParameter: s3_region
            pipelinechannel--s3_secret:
              componentInputParameter: s3_secret
            pipelinechannel--seed:
              componentInputParameter: seed
            pipelinechannel--serve_account:
              componentInputParameter: serve_account
            pipelinechannel--serve_as:
              componentInputParameter: serve_as
            pipelinechannel--serve_gpus:
              componentInputParameter: serve_gpus
            pipelinechannel--serve_memory:
              componentInputParameter: serve_memory
            pipelinechannel--serve_minutes:
              componentInputParameter: serve_minutes
            pipelinechannel--service_account:
              componentInputParameter: service_account
            pipelinechannel--shard_count:
              componentInputParameter: shard_count
            pipelinechannel--sheet:
              componentInputParameter: sheet
            pipelinechannel--shm_size:
              componentInputParameter: shm_size
            pipelinechannel--stall_minutes:
              componentInputParameter: stall_minutes
            pipelinechannel--start_minutes:
              componentInputParameter: start_minutes
            pipelinechannel--stop_seconds:
              componentInputParameter: stop_seconds
            pipelinechannel--system_prompt:
              componentInputParameter: system_prompt
            pipelinechannel--text_column:
              componentInputParameter: text_column
            pipelinechannel--text_unit:
              componentInputParameter: text_unit
            pipelinechannel--tolerations:
              componentInputParameter: tolerations
            pipelinechannel--training_runtime:
              componentInputParameter: training_runtime
            pipelinechannel--trust_remote_code:
              componentInputParameter: trust_remote_code
            pipelinechannel--warmup_steps:
              componentInputParameter: warmup_steps
            pipelinechannel--weight_decay:
              componentInputParameter: weight_decay
        taskInfo:
          name: finetune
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
      annotations:
        defaultValue: ''
        description: For the job and its pods. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      backend:
        defaultValue: auto
        description: 'What builds the network. auto: torchtune if it can do so exactly.
          One of: auto, torchtune, transformers.'
        isOptional: true
        parameterType: STRING
      batch_size:
        defaultValue: 8.0
        description: Rows per optimiser step, over all processes.
        isOptional: true
        parameterType: NUMBER_INTEGER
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
        description: 'Reject a model that is worse than the published one: true or
          false.'
        isOptional: true
        parameterType: BOOLEAN
      compile:
        defaultValue: true
        description: 'On a GPU, use FlexAttention and torch.compile if they pass a
          check at the start: true or false.'
        isOptional: true
        parameterType: BOOLEAN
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
          GPU that has it, otherwise fp32. One of: auto, bf16, fp32.'
        isOptional: true
        parameterType: STRING
      encoding:
        defaultValue: ''
        description: 'Of text files, such as cp1250. Empty: Unicode or Windows-1252.'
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
      extra_metrics:
        defaultValue: ''
        description: More metrics of those forms, to report for the run and its trials.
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
        defaultValue: loss
        description: 'What that comparison is by: loss, exact_match, or module:function
          (min:module:function if lower is better). It must also beat the base.'
        isOptional: true
        parameterType: STRING
      generate_samples:
        defaultValue: 32.0
        description: 'Held-out rows that both models answer. 0: none.'
        isOptional: true
        parameterType: NUMBER_INTEGER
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
        description: A PEFT adapter to continue from, at any model location. It keeps
          its shape; under method=full it is merged in first.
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
        description: 'Peak learning rate. auto: 2e-4 for an adapter, 2e-5 for full.'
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
        description: 'Linear layers to adapt: all, or names such as q_proj,v_proj.'
        isOptional: true
        parameterType: STRING
      lr_schedule:
        defaultValue: cosine
        description: 'How the learning rate falls after its warm-up. One of: cosine,
          linear, constant.'
        isOptional: true
        parameterType: STRING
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
          the longest reference, and at least 32.'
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
        description: The drop in held-out loss that counts as progress.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      min_improvement:
        defaultValue: 0.0
        description: 'Relative drop in held-out loss below which the run is rejected
          (0.05 is 5 percent). 0: any drop will do.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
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
          pvc://claim/path or a folder.'
        parameterType: STRING
      momentum:
        defaultValue: 0.0
        description: Momentum of SGD.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      name:
        defaultValue: ''
        description: 'The line of versions that the model is compared with and published
          into. Empty: one named after the model and the dataset.'
        isOptional: true
        parameterType: STRING
      node_selector:
        defaultValue: ''
        description: Labels that a node must have. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      num_nodes:
        defaultValue: 1.0
        description: Pods that train together.
        isOptional: true
        parameterType: NUMBER_INTEGER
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
      parallelism:
        defaultValue: auto
        description: 'ddp gives every process the whole model, fsdp a shard. auto:
          ddp if it fits. One of: auto, ddp, fsdp.'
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
          {body}.'
        isOptional: true
        parameterType: STRING
      publish:
        defaultValue: true
        description: 'Make an accepted model the current version: true or false.'
        isOptional: true
        parameterType: BOOLEAN
      publish_public:
        defaultValue: false
        description: 'Make a new Hub repository public: true or false.'
        isOptional: true
        parameterType: BOOLEAN
      publish_to:
        defaultValue: ''
        description: Also copy each version to s3://bucket/prefix or hf://org/name.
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
      response_column:
        defaultValue: ''
        description: The column with the answer to learn. Goes with prompt_column.
        isOptional: true
        parameterType: STRING
      response_template:
        defaultValue: ''
        description: In place of response_column, text with columns in braces.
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
      serve_as:
        defaultValue: ''
        description: A KServe InferenceService to point at the current version.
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
        description: The pods' ServiceAccount. They need no rights.
        isOptional: true
        parameterType: STRING
      shard_count:
        defaultValue: 1.0
        description: Steps that tokenise the data side by side. Each uses all of its
          cores.
        isOptional: true
        parameterType: NUMBER_INTEGER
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
      stall_minutes:
        defaultValue: 30.0
        description: Restart a running job that makes no progress for so long.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      start_minutes:
        defaultValue: 60.0
        description: Give up on pods that have not started by then, apart from time
          in a queue.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      stop_seconds:
        defaultValue: 120.0
        description: Time that a job gets to save before it is killed.
        isOptional: true
        parameterType: NUMBER_INTEGER
      system_prompt:
        defaultValue: ''
        description: A system message for every conversation, put before a row's own.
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
          has any. One of: auto, paragraph, line, file.'
        isOptional: true
        parameterType: STRING
      tolerations:
        defaultValue: ''
        description: Kubernetes tolerations, as a JSON or YAML list.
        isOptional: true
        parameterType: STRING
      training_runtime:
        defaultValue: kfp-finetune
        description: The TrainingRuntime of a TrainJob.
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-check-settings:
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
          secretAsEnv:
          - keyToEnv:
            - envVar: HF_TOKEN
              secretKey: HF_TOKEN
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--hf_secret
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: AWS_SESSION_TOKEN
              secretKey: AWS_SESSION_TOKEN
            - envVar: AWS_ENDPOINT_URL
              secretKey: AWS_ENDPOINT_URL
            - envVar: AWS_REGION
              secretKey: AWS_REGION
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--s3_secret
        exec-deliver:
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
          secretAsEnv:
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: AWS_SESSION_TOKEN
              secretKey: AWS_SESSION_TOKEN
            - envVar: AWS_ENDPOINT_URL
              secretKey: AWS_ENDPOINT_URL
            - envVar: AWS_REGION
              secretKey: AWS_REGION
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--s3_secret
        exec-download-dataset:
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
          secretAsEnv:
          - keyToEnv:
            - envVar: HF_TOKEN
              secretKey: HF_TOKEN
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--hf_secret
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: AWS_SESSION_TOKEN
              secretKey: AWS_SESSION_TOKEN
            - envVar: AWS_ENDPOINT_URL
              secretKey: AWS_ENDPOINT_URL
            - envVar: AWS_REGION
              secretKey: AWS_REGION
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--s3_secret
        exec-download-model:
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
          secretAsEnv:
          - keyToEnv:
            - envVar: HF_TOKEN
              secretKey: HF_TOKEN
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--hf_secret
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: AWS_SESSION_TOKEN
              secretKey: AWS_SESSION_TOKEN
            - envVar: AWS_ENDPOINT_URL
              secretKey: AWS_ENDPOINT_URL
            - envVar: AWS_REGION
              secretKey: AWS_REGION
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--s3_secret
        exec-evaluate:
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
        exec-gate:
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
          secretAsEnv:
          - keyToEnv:
            - envVar: HF_TOKEN
              secretKey: HF_TOKEN
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--hf_secret
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: AWS_SESSION_TOKEN
              secretKey: AWS_SESSION_TOKEN
            - envVar: AWS_ENDPOINT_URL
              secretKey: AWS_ENDPOINT_URL
            - envVar: AWS_REGION
              secretKey: AWS_REGION
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--s3_secret
        exec-list-shards:
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
        exec-prepare-dataset:
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
        exec-prepare-dataset-2:
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
        exec-publish:
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
          secretAsEnv:
          - keyToEnv:
            - envVar: HF_TOKEN
              secretKey: HF_TOKEN
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--hf_secret
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: AWS_SESSION_TOKEN
              secretKey: AWS_SESSION_TOKEN
            - envVar: AWS_ENDPOINT_URL
              secretKey: AWS_ENDPOINT_URL
            - envVar: AWS_REGION
              secretKey: AWS_REGION
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--s3_secret
        exec-report:
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
        exec-serve:
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
        exec-train:
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
          pvcMount:
          - componentInputParameter: pipelinechannel--pvc_name
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              componentInputParameter: pipelinechannel--pvc_name
          secretAsEnv:
          - keyToEnv:
            - envVar: HF_TOKEN
              secretKey: HF_TOKEN
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--hf_secret
          - keyToEnv:
            - envVar: AWS_ACCESS_KEY_ID
              secretKey: AWS_ACCESS_KEY_ID
            - envVar: AWS_SECRET_ACCESS_KEY
              secretKey: AWS_SECRET_ACCESS_KEY
            - envVar: AWS_SESSION_TOKEN
              secretKey: AWS_SESSION_TOKEN
            - envVar: AWS_ENDPOINT_URL
              secretKey: AWS_ENDPOINT_URL
            - envVar: AWS_REGION
              secretKey: AWS_REGION
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--s3_secret
          - keyToEnv:
            - envVar: MLFLOW_TRACKING_TOKEN
              secretKey: MLFLOW_TRACKING_TOKEN
            - envVar: MLFLOW_TRACKING_PASSWORD
              secretKey: MLFLOW_TRACKING_PASSWORD
            - envVar: MLFLOW_TRACKING_USERNAME
              secretKey: MLFLOW_TRACKING_USERNAME
            optional: true
            secretNameParameter:
              componentInputParameter: pipelinechannel--mlflow_secret
