"""The public components. `make generate` writes this from bodies/ and the settings."""

# mypy: allow-any-generics
from typing import NamedTuple

from kfp import dsl

from kfp_finetune.components._component import component
from kfp_finetune.components._running import run_step

# fmt: off


class CheckSettingsOutputs(NamedTuple):
    output: str
    run_settings: str
    name: str


@component
def check_settings(
    model: str,
    dataset: str,
    eval_dataset: str = "",
    dataset_subset: str = "",
    dataset_split: str = "train",
    eval_subset: str = "",
    eval_split: str = "",
    training_objective: str = "auto",
    prompt_column: str = "",
    response_column: str = "",
    prompt_template: str = "",
    response_template: str = "",
    text_column: str = "",
    extra_columns: str = "",
    good_label: str = "",
    system_prompt: str = "",
    row_system_prompt: str = "keep",
    train_on_input: bool = False,
    chat_template: str = "model",
    template_args: str = "",
    special_tokens: str = "text",
    on_bad_row: str = "fail",
    max_length: str = "auto",
    eval_fraction: float = 0.05,
    encoding: str = "",
    header: str = "auto",
    sheet: str = "",
    text_unit: str = "auto",
    mix: str = "",
    generate_samples: int = -1,
    generate_tokens: int = 100000,
    max_new_tokens: str = "auto",
    method: str = "lora",
    init_adapter: str = "",
    lora_rank: int = 16,
    lora_alpha: str = "auto",
    lora_dropout: float = 0.0,
    lora_targets: str = "all",
    router_aux_loss_coef: str = "auto",
    export: str = "both",
    learning_rate: str = "auto",
    epochs: int = 3,
    max_steps: str = "auto",
    max_steps_per_epoch: str = "auto",
    batch_size: int = -1,
    seed: int = 0,
    optimizer: str = "adamw",
    lr_schedule: str = "cosine",
    warmup_steps: str = "auto",
    max_grad_norm: float = 1.0,
    weight_decay: float = 0.0,
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    momentum: float = 0.0,
    eval_steps: str = "auto",
    stop_metric: str = "loss",
    patience: int = 3,
    min_delta: float = 0.0,
    checkpoint_steps: str = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
    dtype: str = "auto",
    micro_batch_tokens: str = "auto",
    device_memory: str = "auto",
    compile: bool = True,
    parallelism: str = "auto",
    activation_checkpointing: str = "auto",
    cpu_offload: str = "auto",
    trainer_script: str = "",
    trainer_args: str = "",
    trainer_image: str = "",
    trainer_python: str = "",
    beta: str = "auto",
    sft_weight: float = 0.0,
    group_size: int = 8,
    temperature: float = 1.0,
    teacher: str = "",
    teacher_top_k: int = 64,
    grader: str = "",
    grader_seconds: float = 60.0,
    search: str = "",
    algorithm: str = "tpe",
    objective: str = "loss",
    max_trials: int = 10,
    parallel_trials: int = 1,
    max_failed_trials: int = 3,
    stop_trials: bool = True,
    trial_steps: str = "auto",
    retrain: bool = True,
    search_engine: str = "auto",
    name: str = "",
    min_improvement: float = 0.0,
    share_rows: bool = False,
    extra_metrics: str = "",
    benchmarks: str = "",
    confidence: float = 0.95,
    compare_published: bool = True,
    gate_metric: str = "auto",
    require: str = "",
    guard_dataset: str = "",
    max_forgetting: float = 0.05,
    shard_count: int = 1,
    output: str = "",
    gguf: str = "none",
    publish: bool = True,
    keep_versions: int = 5,
    publish_to: str = "",
    publish_public: bool = False,
    registry: str = "",
    serve_as: str = "",
    serve_gpus: int = 1,
    serve_cpu: str = "",
    serve_memory: str = "24Gi",
    serve_args: str = "",
    serve_account: str = "",
    serve_minutes: float = 30.0,
    mlflow_uri: str = "",
    mlflow_experiment: str = "kfp-finetune",
    mlflow_secret: str = "kfp-finetune-mlflow",
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    hf_secret: str = "kfp-finetune-hf",
    s3_secret: str = "kfp-finetune-s3",
    publish_secret: str = "kfp-finetune-publish",
    launcher: str = "torchrun",
    num_nodes: int = 1,
    gpus_per_node: str = "auto",
    procs_per_node: str = "auto",
    job_kind: str = "auto",
    image: str = "",
    cpu: str = "",
    memory: str = "",
    shm_size: str = "8Gi",
    gpu_resource: str = "nvidia.com/gpu",
    extra_resources: str = "",
    image_pull_secrets: str = "",
    node_selector: str = "",
    tolerations: str = "",
    service_account: str = "",
    labels: str = "",
    annotations: str = "",
    env: str = "",
    priority_class: str = "",
    fs_group: str = "auto",
    queue: str = "",
    training_runtime: str = "kfp-finetune",
    pod_patch: str = "",
    max_restarts: int = 3,
    stall_minutes: float = 30.0,
    start_minutes: float = 60.0,
    orphan_minutes: float = 10.0,
    deadline_hours: float = 72.0,
    stop_seconds: int = 120,
    step_env: str = "",
    step_labels: str = "",
    step_node_selector: str = "",
    step_tolerations: str = "",
    step_memory: str = "1Gi",
    step_retry_policy: str = "auto",
    ca_bundle: str = "",
    model_cache: str = "",
    notify: str = "",
) -> CheckSettingsOutputs:
    """Refuse wrong or contradictory settings before any download, and claim the output folder.

    Args:
        model: The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
            pvc://claim/path, published:NAME[@vN] or a folder.
        dataset: The rows to learn from, as CSV, JSON, Parquet, xlsx or text: s3://bucket/key,
            hf://org/name[@revision], pvc://claim/path, a file, a folder or a glob.
        eval_dataset: Separate rows to evaluate on. Empty: hold out part of the dataset.
        dataset_subset: The subset (configuration) of an hf:// dataset that has several.
        dataset_split: The split of an hf:// dataset to learn from.
        eval_subset: The subset to evaluate on, where it is not dataset_subset.
        eval_split: The split to evaluate on, of an hf:// eval_dataset or else of the dataset.
        training_objective: What to learn from: answers (sft), pairs of a chosen and a rejected
            answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher (distill) or a
            grader (grpo). auto: dpo for rows that have only a pair, and otherwise sft. One of:
            auto, sft, dpo, ipo, orpo, simpo, kto, distill, grpo.
        prompt_column: The column with the user's message. Empty: recognise the usual names.
        response_column: The column with the answer to learn, or the chosen one. Goes with
            prompt_column.
        prompt_template: In place of prompt_column, text with columns in braces: {title}: {body}.
            alpaca: the instruction and the input under Alpaca's preamble.
        response_template: In place of response_column, text with columns in braces.
        text_column: A column to learn whole as plain text, where there are others.
        extra_columns: Columns in other roles, as system=persona,reasoning=notes. The roles are
            system, context, history, tools, reasoning, feedback, rejected and media. feedback=
            means none.
        good_label: The value of the feedback column that marks a good answer. Any other marks a bad
            one. Empty: recognise the usual words, such as true and false.
        system_prompt: A system message for every conversation, put before a row's own.
        row_system_prompt: Keep a row's own system messages, or drop them, so that system_prompt
            replaces them. One of: keep, drop.
        train_on_input: Learn every token of a conversation, and not only its answers.
        chat_template: The model's own template, or ours, which can write tools and system messages.
            One of: model, default.
        template_args: Variables for the chat template, as JSON, YAML or enable_thinking=false. A
            server must pass the same ones.
        special_tokens: Whether a special token that a row spells out, such as <|im_end|>, stays
            text or becomes that token. One of: text, control.
        on_bad_row: Stop at an unusable row, or drop and count it. One of: fail, skip.
        max_length: Most tokens in a row. auto: the longest row, up to the model's context.
        eval_fraction: Share of the rows held out when there is no separate evaluation set.
        encoding: The encoding of text files, such as cp1250. Empty: detect it.
        header: Whether a table has a header: true or false. Without one, its columns are 1, 2 and
            so on.
        sheet: The sheet of an xlsx file that has several.
        text_unit: What makes a row of a plain text file. auto: paragraphs if it has any, and they
            are not very long. One of: auto, paragraph, line, file.
        mix: More datasets to train on, each with its own columns and a weight:
            dataset=chat.jsonl,weight=0.2, or a list of such mappings in JSON or YAML.
        generate_samples: Held-out rows of which both models answer every assistant turn. 0: none.
            auto or -1: all, as far as generate_tokens allows.
        generate_tokens: The budget of generate_samples=auto, in tokens of the references. A turn
            counts as at least 32.
        max_new_tokens: Most tokens in a generated answer. auto: a quarter more than the longest
            reference, and at least 32, or 256 for grpo.
        method: Train a small LoRA or DoRA adapter, the same over 4-bit weights (q), or every
            weight. One of: lora, qlora, dora, qdora, full.
        init_adapter: A PEFT adapter to continue from, at any model location. It keeps its shape;
            under method=full it is merged in first. published: that of the name's current version,
            if there is one.
        lora_rank: Rank of the adapter.
        lora_alpha: The adapter is scaled by lora_alpha / lora_rank. auto: twice the rank.
        lora_dropout: Dropout on the adapter's input.
        lora_targets: Linear layers to adapt: all, or names such as q_proj,v_proj. A mixture's
            experts are adapted only if named, as in all,experts.
        router_aux_loss_coef: Weight of a mixture's load-balancing loss. auto: that of the model's
            config if it sets output_router_logits, and otherwise 0.
        export: Write the merged model, the adapter, or all the method has. One of: both, merged,
            adapter.
        learning_rate: Peak learning rate. auto: 2e-4 for an adapter and 2e-5 for full, or less
            where the objective needs that.
        epochs: Passes over the training rows.
        max_steps: Optimiser steps, over as many epochs as they take. auto: epochs decides.
        max_steps_per_epoch: Where epochs decides, count an epoch as at most this many optimiser
            steps. auto: as many as its rows need.
        batch_size: Rows per optimiser step, over all processes. auto or -1: 8, or one for each GPU
            if there are more.
        seed: Seed of the row order and the adapter's start.
        optimizer: The update rule. One of: adamw, sgd.
        lr_schedule: How the learning rate falls after its warm-up. One of: cosine, linear,
            constant.
        warmup_steps: Steps in which the rate rises. auto: 5 percent of all.
        max_grad_norm: Gradients are clipped to this norm. 0: never.
        weight_decay: Decay of the trained matrices; not of norms and biases.
        adam_beta1: Memory of AdamW's mean.
        adam_beta2: Memory of its variance.
        adam_epsilon: Added to its denominator.
        momentum: Momentum of SGD.
        eval_steps: Optimiser steps between evaluations. auto: 4 to 20 evaluations in the run.
        stop_metric: What chooses the best checkpoint and counts as progress: loss, a metric as in
            extra_metrics, or reward. Most metrics generate answers at every evaluation.
        patience: Stop after this many evaluations without progress. 0: never stop early.
        min_delta: The gain in stop_metric that counts as progress.
        checkpoint_steps: Optimiser steps between checkpoints; one also follows every evaluation.
            auto: every 10 minutes.
        backend: What builds the network. auto: torchtune if it can do so exactly. nemo,
            torchtune_recipe and script train in place of our loop; all else then runs as under
            auto. One of: auto, torchtune, transformers, nemo, torchtune_recipe, script.
        trust_remote_code: Run the Python code that comes with the model: true or false.
        dtype: Precision of the computation and the export. auto: bf16 on a GPU that has it, fp16 on
            an older GPU, and fp32 on a CPU. One of: auto, bf16, fp16, fp32.
        micro_batch_tokens: Most tokens computed at once. Lower it to save memory; results stay the
            same. auto: as many as fit.
        device_memory: GB of memory for each process: its GPU's, or its share of the machine's.
            auto: as found, which on a cluster is only once the job has its GPUs.
        compile: On a GPU, use FlexAttention and torch.compile if they pass a check at the start:
            true or false.
        parallelism: ddp gives every process the whole model, hsdp every node, and fsdp shards it
            over all processes. auto: the first of these that fits. One of: auto, ddp, hsdp, fsdp.
        activation_checkpointing: Run each layer twice in place of keeping its activations: true or
            false. auto: if they would not fit.
        cpu_offload: Keep the weights and the optimiser in main memory, under fsdp: true or false.
            auto: if their shards would not fit the GPUs.
        trainer_script: The Python file that trains under backend=script: a path, or
            pvc://claim/train.py.
        trainer_args: The script's arguments, or key=value overrides of NeMo's or torchtune's
            config, with spaces between.
        trainer_image: The image of the trainer's job. All other jobs keep image. Empty: image.
        trainer_python: The trainer's Python, such as that of another virtual environment. Empty:
            ours, or on a cluster the image's python3.
        beta: A higher value keeps the model closer to where it started; under orpo, it is the
            weight of the preference. auto: 2 for simpo, and otherwise 0.1.
        sft_weight: Weight of the supervised loss on the chosen answers, which is added to that of a
            preference objective or of distill.
        group_size: Answers that grpo samples for each prompt.
        temperature: Temperature at which grpo samples them.
        teacher: The model that distill learns from, at any model location. It needs the same
            tokenizer as model.
        teacher_top_k: How many of the teacher's likeliest tokens are stored for each learned token.
            All others count as one.
        grader: Scores each answer, and is reported as reward, which grpo maximises: a built-in
            metric of one answer, or module:function, called with prompt, answer, reference and row.
        grader_seconds: Under grpo, the time after which a call of the grader counts as failed.
        search: The settings to vary, as name=values with commas between, or as JSON. Values are
            log(low,high), uniform(low,high), int(low,high), or values with commas between.
        algorithm: How the next trial's values are chosen. One of: random, grid, tpe, cmaes,
            bayesian.
        objective: What decides: loss, exact_match, contains, number, accuracy, json_valid,
            json_fields, tool_call, tool_name, chrf, rouge_l, macro_f1, preference_accuracy,
            teacher_kl, or module:function (min:module:function if lower is better).
        max_trials: Trials in all.
        parallel_trials: Trials at once, each with a job's full resources.
        max_failed_trials: Trials that may fail, as by diverging, before the search does.
        stop_trials: Stop a trial whose held-out loss is behind the median: true or false.
        trial_steps: Optimiser steps of a trial. auto: those of a whole run.
        retrain: After trials of trial_steps, train anew with the best settings, in full: true or
            false. false exports the short trial.
        search_engine: What runs the search. auto: Katib, where it can. One of: auto, katib, optuna.
        name: The name that the model is published under, and whose current version it is compared
            with. Empty: one made of the model, the dataset, and any subset, split, sheet and
            columns that are named.
        min_improvement: Relative gain in held-out loss, or in the objective's own metric, below
            which the run is rejected (0.05 is 5 percent). 0: the model must only not be worse than
            its base.
        share_rows: Quote rows, answers and the system prompt in the report that KFP's UI shows to
            all who can see the run: true or false. The report in the output always has them.
        extra_metrics: Metrics to report for the run and its trials, beside those that fit the
            references: loss, exact_match, contains, number, accuracy, json_valid, json_fields,
            tool_call, tool_name, chrf, rouge_l, macro_f1, preference_accuracy, teacher_kl, or
            module:function (min:module:function if lower is better).
        benchmarks: lm-eval tasks to run on both models: names, or task YAML files or folders. Each
            figure is reported as TASK/METRIC. It needs the extra benchmarks.
        confidence: How sure it must be that a model is better or worse: 0.5 to 0.999. 0: compare
            the bare figures.
        compare_published: Replace a model only by one that is shown to be better: true or false.
        gate_metric: What that comparison is by: a metric as in extra_metrics, or reward. auto:
            loss, or the objective's own, which is preference_accuracy, teacher_kl or reward.
        require: Floors that the model must meet on the held-out rows, such as
            macro_f1>=0.9,json_valid>=1,f1[fraud]>=0.8,loss<0.5, or on benchmarks, such as
            arc_easy/acc>=0.5.
        guard_dataset: Rows of other skills, which the model must not forget.
        max_forgetting: Relative rise in loss on guard_dataset, over the base's, that is tolerated.
        shard_count: Steps that tokenise the data side by side. Each uses all of its cores.
        output: The folder, pvc://claim/path or s3://bucket/prefix that receives the model and the
            report. Empty: a folder in the store, called as the run's name is.
        gguf: Also export the model for llama.cpp and Ollama, in this type. It needs the extra gguf,
            and the types with a k need llama-quantize. One of: none, f16, bf16, q8_0, q6_k, q5_k_m,
            q5_k_s, q4_k_m, q4_k_s, q3_k_m, q2_k.
        publish: Make an accepted model the current version: true or false.
        keep_versions: Newest versions to keep, beside the current and the served ones. 0: delete
            nothing from the store.
        publish_to: Also copy each version to s3://bucket/prefix, hf://org/name or
            oci://registry/repository.
        publish_public: Make a new Hub repository public, and allow one that is: true or false.
        registry: The URL of a Kubeflow Model Registry, to register each version in.
        serve_as: A KServe InferenceService to point at the current version.
        serve_gpus: GPUs of each replica (nvidia.com/gpu).
        serve_cpu: CPUs of each replica, as its request and its limit, such as 8 or 500m. Empty:
            what the service has, at first its runtime's, which is 1 in KServe's own.
        serve_memory: Memory of each replica.
        serve_args: Arguments for the model server, as in a shell: '--max_model_len=32768
            --dtype=bfloat16'. Empty: what the service has, at first a context that fits the rows.
        serve_account: Its ServiceAccount, which for a bucket holds the credentials.
        serve_minutes: Time to wait for it to be ready. 0: do not wait.
        mlflow_uri: An MLflow server for the metrics. Empty: MLFLOW_TRACKING_URI.
        mlflow_experiment: The experiment there.
        mlflow_secret: On a cluster, the Secret with MLFLOW_TRACKING_TOKEN, or with
            MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD. It need not exist.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        hf_secret: Name of the Secret with the key HF_TOKEN. It need not exist.
        s3_secret: Name of the Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. It
            need not exist.
        publish_secret: Name of the Secret with the keys OCI_USERNAME and OCI_PASSWORD, or
            MODEL_REGISTRY_TOKEN. It need not exist.
        launcher: What starts the processes. The training is the same. One of: torchrun, accelerate,
            mpirun, deepspeed.
        num_nodes: Pods that train together.
        gpus_per_node: GPUs for each pod. auto: none on a cluster; elsewhere, those that are found.
        procs_per_node: Processes in each pod. auto: one a GPU, or one.
        job_kind: What runs the processes. job is an Indexed Job, which needs no operator; local is
            the step's own pod or machine. auto: the first that the cluster can run. One of: auto,
            trainjob, pytorchjob, mpijob, job, local.
        image: The job's image. Empty: that of the step itself.
        cpu: CPUs that each pod requests, such as 8 or 500m.
        memory: Memory of each pod, such as 64Gi.
        shm_size: Size of /dev/shm, through which a node's GPUs talk.
        gpu_resource: The resource name of a GPU.
        extra_resources: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value with
            commas between, or as JSON.
        image_pull_secrets: Secrets to pull the image with. Empty: those of the step.
        node_selector: Labels that a node must have. As name=value with commas between, or as JSON.
        tolerations: Kubernetes tolerations, as a JSON or YAML list.
        service_account: The pods' ServiceAccount. It needs no rights in Kubernetes. Empty: the
            step's, without its token, if only its role reaches the store's bucket.
        labels: For the job and its pods. As name=value with commas between, or as JSON.
        annotations: For the job and its pods. As name=value with commas between, or as JSON.
        env: Environment variables, such as NCCL_DEBUG=INFO. As name=value with commas between, or
            as JSON.
        priority_class: The pods' PriorityClass.
        fs_group: The group that owns the volume. auto: as in the step.
        queue: A Kueue LocalQueue, which admits all the pods together.
        training_runtime: The TrainingRuntime of a TrainJob.
        pod_patch: JSON or YAML merged into the pod template, for anything else. List items merge by
            name; the container is named node.
        max_restarts: Restarts after a lost pod or a stall. Never after bad input.
        stall_minutes: Restart a job, or fail a step, whose work makes no progress for so long.
        start_minutes: Give up on pods that have not started by then, apart from time in a queue.
        orphan_minutes: A job that no step has followed for so long saves and stops by itself.
        deadline_hours: End the job after this long. The next run resumes it.
        stop_seconds: Time that a job gets to save before it is killed.
        step_env: Environment variables, such as HF_ENDPOINT or HTTPS_PROXY. As name=value with
            commas between, or as JSON.
        step_labels: The pods' labels. As name=value with commas between, or as JSON.
        step_node_selector: Labels that a node must have. As name=value with commas between, or as
            JSON.
        step_tolerations: Kubernetes tolerations, as a JSON or YAML list.
        step_memory: Memory that each pod requests.
        step_retry_policy: Which endings of a step's pod Argo retries. auto: as the server is set
            up. KFP 2.17 and earlier refuse a pipeline with any other value. One of: auto, Always,
            OnFailure, OnError.
        ca_bundle: A ConfigMap whose key ca-bundle.crt holds all the certificates that steps and
            jobs are to trust.
        model_cache: A claim with models that several teams share. They are read in place.
        notify: Post each run's outcome to a webhook. This names what holds its URL: on a cluster a
            Secret with the key url, elsewhere an environment variable.

    Returns:
        output: The folder that will receive the result.
        run_settings: All the settings as JSON, for the input of that name of any later step.
        name: The name that versions are published under, worked out if it was not given.
    """
    return CheckSettingsOutputs(*run_step("check_settings", locals()))


class CleanUpOutputs(NamedTuple):
    deleted: str


@component
def clean_up(
    run_id: str = "",
    notify: str = "",
) -> CleanUpOutputs:
    """Delete any job that this run has left. Make it the task of a dsl.ExitHandler.

    Given the store, it also completes the record of each finetune_steps of this run.

    Args:
        run_id: What labels this run's jobs. Empty: the id of the KFP run.
        notify: Post those outcomes to the webhook in this Secret, which use_notify mounts.

    Returns:
        deleted: The names of the jobs, with spaces between.
    """
    return CleanUpOutputs(*run_step("clean_up", locals()))


class DeliverOutputs(NamedTuple):
    output: str


@component
def deliver(
    training: str,
    report: str,
    output: str,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    run_settings: str = "",
) -> DeliverOutputs:
    """Copy the model and its report into the output folder. Fails if the run is rejected.

    Args:
        training: The output of train.
        report: The output of publish, or of report.
        output: The folder, pvc://claim/path or s3://bucket/prefix to fill.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        run_settings: The output of check_settings. It sets each input that is left at its default.

    Returns:
        output: The folder with model/, adapter/, metrics.jsonl, result.json and report.html.
    """
    return DeliverOutputs(*run_step("deliver", locals()))


class DownloadDatasetOutputs(NamedTuple):
    dataset: str
    eval_dataset: str


@component
def download_dataset(
    dataset: str = "",
    eval_dataset: str = "",
    dataset_subset: str = "",
    dataset_split: str = "train",
    eval_subset: str = "",
    eval_split: str = "",
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    run_settings: str = "",
    dataset_artifact: dsl.Input[dsl.Dataset] = None,
    eval_dataset_artifact: dsl.Input[dsl.Dataset] = None,
) -> DownloadDatasetOutputs:
    """Download a dataset, and any separate evaluation set, into the store.

    Args:
        dataset: The rows to learn from, as CSV, JSON, Parquet, xlsx or text: s3://bucket/key,
            hf://org/name[@revision], pvc://claim/path, a file, a folder or a glob.
        eval_dataset: Separate rows to evaluate on. Empty: hold out part of the dataset.
        dataset_subset: The subset (configuration) of an hf:// dataset that has several.
        dataset_split: The split of an hf:// dataset to learn from.
        eval_subset: The subset to evaluate on, where it is not dataset_subset.
        eval_split: The split to evaluate on, of an hf:// eval_dataset or else of the dataset.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        run_settings: The output of check_settings. It sets each input that is left at its default.
        dataset_artifact: In place of dataset: an artifact of your own step.
        eval_dataset_artifact: In place of eval_dataset: an artifact of your own step.

    Returns:
        dataset: The folder of the training files; a file that needs no download stays a file.
        eval_dataset: The same for the evaluation set. Empty if there is none.
    """
    return DownloadDatasetOutputs(*run_step("download_dataset", locals()))


class DownloadModelOutputs(NamedTuple):
    model: str


@component
def download_model(
    model: str = "",
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    only_if_trainable: bool = False,
    backend: str = "auto",
    trust_remote_code: bool = False,
    run_settings: str = "",
    model_artifact: dsl.Input[dsl.Model] = None,
) -> DownloadModelOutputs:
    """Download a model into the store, once, at a pinned commit.

    Args:
        model: The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
            pvc://claim/path, published:NAME[@vN] or a folder.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        only_if_trainable: Refuse a model that train would refuse, before its weights are fetched.
        backend: What builds the network. auto: torchtune if it can do so exactly. nemo,
            torchtune_recipe and script train in place of our loop; all else then runs as under
            auto. One of: auto, torchtune, transformers, nemo, torchtune_recipe, script.
        trust_remote_code: Run the Python code that comes with the model: true or false.
        run_settings: The output of check_settings. It sets each input that is left at its default.
        model_artifact: In place of model: an artifact of your own step.

    Returns:
        model: The model's folder. To alter the model, write a copy elsewhere in the store.
    """
    return DownloadModelOutputs(*run_step("download_model", locals()))


class EvaluateOutputs(NamedTuple):
    evaluation: str


@component
def evaluate(
    model: str,
    data: str,
    metrics: dsl.Output[dsl.Metrics],
    tuned_model: str = "",
    generate_samples: int = -1,
    generate_tokens: int = 100000,
    max_new_tokens: str = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
    dtype: str = "auto",
    micro_batch_tokens: str = "auto",
    device_memory: str = "auto",
    compile: bool = True,
    parallelism: str = "auto",
    activation_checkpointing: str = "auto",
    cpu_offload: str = "auto",
    teacher: str = "",
    teacher_top_k: int = 64,
    launcher: str = "torchrun",
    num_nodes: int = 1,
    gpus_per_node: str = "auto",
    procs_per_node: str = "auto",
    job_kind: str = "auto",
    image: str = "",
    cpu: str = "",
    memory: str = "",
    shm_size: str = "8Gi",
    gpu_resource: str = "nvidia.com/gpu",
    extra_resources: str = "",
    image_pull_secrets: str = "",
    node_selector: str = "",
    tolerations: str = "",
    service_account: str = "",
    labels: str = "",
    annotations: str = "",
    env: str = "",
    priority_class: str = "",
    fs_group: str = "auto",
    queue: str = "",
    training_runtime: str = "kfp-finetune",
    pod_patch: str = "",
    max_restarts: int = 3,
    stall_minutes: float = 30.0,
    start_minutes: float = 60.0,
    orphan_minutes: float = 10.0,
    deadline_hours: float = 72.0,
    stop_seconds: int = 120,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    run_id: str = "",
    run_settings: str = "",
    tuned_model_artifact: dsl.Input[dsl.Model] = None,
) -> EvaluateOutputs:
    """Compare a tuned model with its base on the held-out rows.

    Args:
        model: The base model: the output of download_model, or any model location.
        data: The output of prepare_dataset.
        tuned_model: The output of train, any model location, or the folder of a LoRA adapter.
        generate_samples: Held-out rows of which both models answer every assistant turn. 0: none.
            auto or -1: all, as far as generate_tokens allows.
        generate_tokens: The budget of generate_samples=auto, in tokens of the references. A turn
            counts as at least 32.
        max_new_tokens: Most tokens in a generated answer. auto: a quarter more than the longest
            reference, and at least 32, or 256 for grpo.
        backend: What builds the network. auto: torchtune if it can do so exactly. nemo,
            torchtune_recipe and script train in place of our loop; all else then runs as under
            auto. One of: auto, torchtune, transformers, nemo, torchtune_recipe, script.
        trust_remote_code: Run the Python code that comes with the model: true or false.
        dtype: Precision of the computation and the export. auto: bf16 on a GPU that has it, fp16 on
            an older GPU, and fp32 on a CPU. One of: auto, bf16, fp16, fp32.
        micro_batch_tokens: Most tokens computed at once. Lower it to save memory; results stay the
            same. auto: as many as fit.
        device_memory: GB of memory for each process: its GPU's, or its share of the machine's.
            auto: as found, which on a cluster is only once the job has its GPUs.
        compile: On a GPU, use FlexAttention and torch.compile if they pass a check at the start:
            true or false.
        parallelism: ddp gives every process the whole model, hsdp every node, and fsdp shards it
            over all processes. auto: the first of these that fits. One of: auto, ddp, hsdp, fsdp.
        activation_checkpointing: Run each layer twice in place of keeping its activations: true or
            false. auto: if they would not fit.
        cpu_offload: Keep the weights and the optimiser in main memory, under fsdp: true or false.
            auto: if their shards would not fit the GPUs.
        teacher: The model that distill learns from, at any model location. It needs the same
            tokenizer as model.
        teacher_top_k: How many of the teacher's likeliest tokens are stored for each learned token.
            All others count as one.
        launcher: What starts the processes. The training is the same. One of: torchrun, accelerate,
            mpirun, deepspeed.
        num_nodes: Pods that train together.
        gpus_per_node: GPUs for each pod. auto: none on a cluster; elsewhere, those that are found.
        procs_per_node: Processes in each pod. auto: one a GPU, or one.
        job_kind: What runs the processes. job is an Indexed Job, which needs no operator; local is
            the step's own pod or machine. auto: the first that the cluster can run. One of: auto,
            trainjob, pytorchjob, mpijob, job, local.
        image: The job's image. Empty: that of the step itself.
        cpu: CPUs that each pod requests, such as 8 or 500m.
        memory: Memory of each pod, such as 64Gi.
        shm_size: Size of /dev/shm, through which a node's GPUs talk.
        gpu_resource: The resource name of a GPU.
        extra_resources: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value with
            commas between, or as JSON.
        image_pull_secrets: Secrets to pull the image with. Empty: those of the step.
        node_selector: Labels that a node must have. As name=value with commas between, or as JSON.
        tolerations: Kubernetes tolerations, as a JSON or YAML list.
        service_account: The pods' ServiceAccount. It needs no rights in Kubernetes. Empty: the
            step's, without its token, if only its role reaches the store's bucket.
        labels: For the job and its pods. As name=value with commas between, or as JSON.
        annotations: For the job and its pods. As name=value with commas between, or as JSON.
        env: Environment variables, such as NCCL_DEBUG=INFO. As name=value with commas between, or
            as JSON.
        priority_class: The pods' PriorityClass.
        fs_group: The group that owns the volume. auto: as in the step.
        queue: A Kueue LocalQueue, which admits all the pods together.
        training_runtime: The TrainingRuntime of a TrainJob.
        pod_patch: JSON or YAML merged into the pod template, for anything else. List items merge by
            name; the container is named node.
        max_restarts: Restarts after a lost pod or a stall. Never after bad input.
        stall_minutes: Restart a job, or fail a step, whose work makes no progress for so long.
        start_minutes: Give up on pods that have not started by then, apart from time in a queue.
        orphan_minutes: A job that no step has followed for so long saves and stops by itself.
        deadline_hours: End the job after this long. The next run resumes it.
        stop_seconds: Time that a job gets to save before it is killed.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        run_id: What labels this run's jobs. Empty: the id of the KFP run.
        run_settings: The output of check_settings. It sets each input that is left at its default.
        tuned_model_artifact: In place of tuned_model: an artifact of your own step.

    Returns:
        evaluation: The folder with evaluation.json: the scores, and both models' answers.
        metrics: Loss, perplexity and exact match of both models.
    """
    return EvaluateOutputs(*run_step("evaluate", locals()))


class EvaluateModelOutputs(NamedTuple):
    report: str
    status: str


@component
def evaluate_model(
    metrics: dsl.Output[dsl.Metrics],
    html: dsl.Output[dsl.HTML],
    model: str = "",
    dataset: str = "",
    dataset_subset: str = "",
    eval_split: str = "",
    training_objective: str = "auto",
    prompt_column: str = "",
    response_column: str = "",
    prompt_template: str = "",
    response_template: str = "",
    text_column: str = "",
    extra_columns: str = "",
    good_label: str = "",
    system_prompt: str = "",
    row_system_prompt: str = "keep",
    train_on_input: bool = False,
    chat_template: str = "model",
    template_args: str = "",
    special_tokens: str = "text",
    on_bad_row: str = "fail",
    max_length: str = "auto",
    encoding: str = "",
    header: str = "auto",
    sheet: str = "",
    text_unit: str = "auto",
    generate_samples: int = -1,
    generate_tokens: int = 100000,
    max_new_tokens: str = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
    dtype: str = "auto",
    micro_batch_tokens: str = "auto",
    device_memory: str = "auto",
    compile: bool = True,
    parallelism: str = "auto",
    activation_checkpointing: str = "auto",
    cpu_offload: str = "auto",
    teacher: str = "",
    teacher_top_k: int = 64,
    share_rows: bool = False,
    grader: str = "",
    grader_seconds: float = 60.0,
    extra_metrics: str = "",
    benchmarks: str = "",
    confidence: float = 0.95,
    gate_metric: str = "auto",
    require: str = "",
    launcher: str = "torchrun",
    num_nodes: int = 1,
    gpus_per_node: str = "auto",
    procs_per_node: str = "auto",
    job_kind: str = "auto",
    image: str = "",
    cpu: str = "",
    memory: str = "",
    shm_size: str = "8Gi",
    gpu_resource: str = "nvidia.com/gpu",
    extra_resources: str = "",
    image_pull_secrets: str = "",
    node_selector: str = "",
    tolerations: str = "",
    service_account: str = "",
    labels: str = "",
    annotations: str = "",
    env: str = "",
    priority_class: str = "",
    fs_group: str = "auto",
    queue: str = "",
    training_runtime: str = "kfp-finetune",
    pod_patch: str = "",
    max_restarts: int = 3,
    stall_minutes: float = 30.0,
    start_minutes: float = 60.0,
    orphan_minutes: float = 10.0,
    deadline_hours: float = 72.0,
    stop_seconds: int = 120,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    against: str = "",
    report_to: str = "",
    run_id: str = "",
    run_settings: str = "",
    model_artifact: dsl.Input[dsl.Model] = None,
    dataset_artifact: dsl.Input[dsl.Dataset] = None,
) -> EvaluateModelOutputs:
    """Score an existing model on every row of a dataset, alone or against another model.

    Args:
        model: A model, an adapter, an output folder, or published:NAME[@vN].
        dataset: The rows to score it on, at any dataset location.
        dataset_subset: The subset (configuration) of an hf:// dataset that has several.
        eval_split: The split to evaluate on, of an hf:// eval_dataset or else of the dataset.
        training_objective: What to learn from: answers (sft), pairs of a chosen and a rejected
            answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher (distill) or a
            grader (grpo). auto: dpo for rows that have only a pair, and otherwise sft. One of:
            auto, sft, dpo, ipo, orpo, simpo, kto, distill, grpo.
        prompt_column: The column with the user's message. Empty: recognise the usual names.
        response_column: The column with the answer to learn, or the chosen one. Goes with
            prompt_column.
        prompt_template: In place of prompt_column, text with columns in braces: {title}: {body}.
            alpaca: the instruction and the input under Alpaca's preamble.
        response_template: In place of response_column, text with columns in braces.
        text_column: A column to learn whole as plain text, where there are others.
        extra_columns: Columns in other roles, as system=persona,reasoning=notes. The roles are
            system, context, history, tools, reasoning, feedback, rejected and media. feedback=
            means none.
        good_label: The value of the feedback column that marks a good answer. Any other marks a bad
            one. Empty: recognise the usual words, such as true and false.
        system_prompt: A system message for every conversation, put before a row's own.
        row_system_prompt: Keep a row's own system messages, or drop them, so that system_prompt
            replaces them. One of: keep, drop.
        train_on_input: Learn every token of a conversation, and not only its answers.
        chat_template: The model's own template, or ours, which can write tools and system messages.
            One of: model, default.
        template_args: Variables for the chat template, as JSON, YAML or enable_thinking=false. A
            server must pass the same ones.
        special_tokens: Whether a special token that a row spells out, such as <|im_end|>, stays
            text or becomes that token. One of: text, control.
        on_bad_row: Stop at an unusable row, or drop and count it. One of: fail, skip.
        max_length: Most tokens in a row. auto: the longest row, up to the model's context.
        encoding: The encoding of text files, such as cp1250. Empty: detect it.
        header: Whether a table has a header: true or false. Without one, its columns are 1, 2 and
            so on.
        sheet: The sheet of an xlsx file that has several.
        text_unit: What makes a row of a plain text file. auto: paragraphs if it has any, and they
            are not very long. One of: auto, paragraph, line, file.
        generate_samples: Held-out rows of which both models answer every assistant turn. 0: none.
            auto or -1: all, as far as generate_tokens allows.
        generate_tokens: The budget of generate_samples=auto, in tokens of the references. A turn
            counts as at least 32.
        max_new_tokens: Most tokens in a generated answer. auto: a quarter more than the longest
            reference, and at least 32, or 256 for grpo.
        backend: What builds the network. auto: torchtune if it can do so exactly. nemo,
            torchtune_recipe and script train in place of our loop; all else then runs as under
            auto. One of: auto, torchtune, transformers, nemo, torchtune_recipe, script.
        trust_remote_code: Run the Python code that comes with the model: true or false.
        dtype: Precision of the computation and the export. auto: bf16 on a GPU that has it, fp16 on
            an older GPU, and fp32 on a CPU. One of: auto, bf16, fp16, fp32.
        micro_batch_tokens: Most tokens computed at once. Lower it to save memory; results stay the
            same. auto: as many as fit.
        device_memory: GB of memory for each process: its GPU's, or its share of the machine's.
            auto: as found, which on a cluster is only once the job has its GPUs.
        compile: On a GPU, use FlexAttention and torch.compile if they pass a check at the start:
            true or false.
        parallelism: ddp gives every process the whole model, hsdp every node, and fsdp shards it
            over all processes. auto: the first of these that fits. One of: auto, ddp, hsdp, fsdp.
        activation_checkpointing: Run each layer twice in place of keeping its activations: true or
            false. auto: if they would not fit.
        cpu_offload: Keep the weights and the optimiser in main memory, under fsdp: true or false.
            auto: if their shards would not fit the GPUs.
        teacher: The model that distill learns from, at any model location. It needs the same
            tokenizer as model.
        teacher_top_k: How many of the teacher's likeliest tokens are stored for each learned token.
            All others count as one.
        share_rows: Quote rows, answers and the system prompt in the report that KFP's UI shows to
            all who can see the run: true or false. The report in the output always has them.
        grader: Scores each answer, and is reported as reward, which grpo maximises: a built-in
            metric of one answer, or module:function, called with prompt, answer, reference and row.
        grader_seconds: Under grpo, the time after which a call of the grader counts as failed.
        extra_metrics: Metrics to report for the run and its trials, beside those that fit the
            references: loss, exact_match, contains, number, accuracy, json_valid, json_fields,
            tool_call, tool_name, chrf, rouge_l, macro_f1, preference_accuracy, teacher_kl, or
            module:function (min:module:function if lower is better).
        benchmarks: lm-eval tasks to run on both models: names, or task YAML files or folders. Each
            figure is reported as TASK/METRIC. It needs the extra benchmarks.
        confidence: How sure it must be that a model is better or worse: 0.5 to 0.999. 0: compare
            the bare figures.
        gate_metric: What that comparison is by: a metric as in extra_metrics, or reward. auto:
            loss, or the objective's own, which is preference_accuracy, teacher_kl or reward.
        require: Floors that the model must meet on the held-out rows, such as
            macro_f1>=0.9,json_valid>=1,f1[fraud]>=0.8,loss<0.5, or on benchmarks, such as
            arc_easy/acc>=0.5.
        launcher: What starts the processes. The training is the same. One of: torchrun, accelerate,
            mpirun, deepspeed.
        num_nodes: Pods that train together.
        gpus_per_node: GPUs for each pod. auto: none on a cluster; elsewhere, those that are found.
        procs_per_node: Processes in each pod. auto: one a GPU, or one.
        job_kind: What runs the processes. job is an Indexed Job, which needs no operator; local is
            the step's own pod or machine. auto: the first that the cluster can run. One of: auto,
            trainjob, pytorchjob, mpijob, job, local.
        image: The job's image. Empty: that of the step itself.
        cpu: CPUs that each pod requests, such as 8 or 500m.
        memory: Memory of each pod, such as 64Gi.
        shm_size: Size of /dev/shm, through which a node's GPUs talk.
        gpu_resource: The resource name of a GPU.
        extra_resources: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value with
            commas between, or as JSON.
        image_pull_secrets: Secrets to pull the image with. Empty: those of the step.
        node_selector: Labels that a node must have. As name=value with commas between, or as JSON.
        tolerations: Kubernetes tolerations, as a JSON or YAML list.
        service_account: The pods' ServiceAccount. It needs no rights in Kubernetes. Empty: the
            step's, without its token, if only its role reaches the store's bucket.
        labels: For the job and its pods. As name=value with commas between, or as JSON.
        annotations: For the job and its pods. As name=value with commas between, or as JSON.
        env: Environment variables, such as NCCL_DEBUG=INFO. As name=value with commas between, or
            as JSON.
        priority_class: The pods' PriorityClass.
        fs_group: The group that owns the volume. auto: as in the step.
        queue: A Kueue LocalQueue, which admits all the pods together.
        training_runtime: The TrainingRuntime of a TrainJob.
        pod_patch: JSON or YAML merged into the pod template, for anything else. List items merge by
            name; the container is named node.
        max_restarts: Restarts after a lost pod or a stall. Never after bad input.
        stall_minutes: Restart a job, or fail a step, whose work makes no progress for so long.
        start_minutes: Give up on pods that have not started by then, apart from time in a queue.
        orphan_minutes: A job that no step has followed for so long saves and stops by itself.
        deadline_hours: End the job after this long. The next run resumes it.
        stop_seconds: Time that a job gets to save before it is killed.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        against: A second model, to compare with on the same rows.
        report_to: A folder, pvc://claim/path or s3://bucket/prefix to copy the report into.
        run_id: What labels this run's jobs. Empty: the id of the KFP run.
        run_settings: The output of check_settings. It sets each input that is left at its default.
        model_artifact: In place of model: an artifact of your own step.
        dataset_artifact: In place of dataset: an artifact of your own step.

    Returns:
        report: The folder with result.json, report.html and predictions.jsonl.
        status: rejected if the model misses a floor in require, and otherwise succeeded.
        metrics: The scores of each model.
        html: The page, for the Visualizations tab. It quotes no row unless share_rows is true.
    """
    return EvaluateModelOutputs(*run_step("evaluate_model", locals()))


class ExportGgufOutputs(NamedTuple):
    gguf: str


@component
def export_gguf(
    model: str,
    gguf: str = "none",
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    data: str = "",
    evaluation: str = "",
    run_settings: str = "",
) -> ExportGgufOutputs:
    """Write a model as a GGUF file with a Modelfile, for llama.cpp and Ollama.

    Args:
        model: The output tuned_model of train, or the location of any merged model.
        gguf: Also export the model for llama.cpp and Ollama, in this type. It needs the extra gguf,
            and the types with a k need llama-quantize. One of: none, f16, bf16, q8_0, q6_k, q5_k_m,
            q5_k_s, q4_k_m, q4_k_s, q3_k_m, q2_k.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        data: The output of prepare_dataset.
        evaluation: The output of evaluate. With data, llama-server verifies the file on its rows.
        run_settings: The output of check_settings. It sets each input that is left at its default.

    Returns:
        gguf: The folder that has both files in gguf/, for report.
    """
    return ExportGgufOutputs(*run_step("export_gguf", locals()))


class GateOutputs(NamedTuple):
    gate: str


@component
def gate(
    model: str,
    data: str,
    training: str,
    evaluation: str,
    name: str,
    grader: str = "",
    grader_seconds: float = 60.0,
    extra_metrics: str = "",
    benchmarks: str = "",
    confidence: float = 0.95,
    compare_published: bool = True,
    gate_metric: str = "auto",
    require: str = "",
    guard_dataset: str = "",
    max_forgetting: float = 0.05,
    launcher: str = "torchrun",
    num_nodes: int = 1,
    gpus_per_node: str = "auto",
    procs_per_node: str = "auto",
    job_kind: str = "auto",
    image: str = "",
    cpu: str = "",
    memory: str = "",
    shm_size: str = "8Gi",
    gpu_resource: str = "nvidia.com/gpu",
    extra_resources: str = "",
    image_pull_secrets: str = "",
    node_selector: str = "",
    tolerations: str = "",
    service_account: str = "",
    labels: str = "",
    annotations: str = "",
    env: str = "",
    priority_class: str = "",
    fs_group: str = "auto",
    queue: str = "",
    training_runtime: str = "kfp-finetune",
    pod_patch: str = "",
    max_restarts: int = 3,
    stall_minutes: float = 30.0,
    start_minutes: float = 60.0,
    orphan_minutes: float = 10.0,
    deadline_hours: float = 72.0,
    stop_seconds: int = 120,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    run_id: str = "",
    run_settings: str = "",
    output: str = "",
) -> GateOutputs:
    """Compare a tuned model with whatever it would replace, and check its floors.

    Args:
        model: The output of download_model.
        data: The output of prepare_dataset, or of tune.
        training: The output of train or tune.
        evaluation: The output of evaluate.
        name: The name whose published versions the model is compared with.
        grader: Scores each answer, and is reported as reward, which grpo maximises: a built-in
            metric of one answer, or module:function, called with prompt, answer, reference and row.
        grader_seconds: Under grpo, the time after which a call of the grader counts as failed.
        extra_metrics: Metrics to report for the run and its trials, beside those that fit the
            references: loss, exact_match, contains, number, accuracy, json_valid, json_fields,
            tool_call, tool_name, chrf, rouge_l, macro_f1, preference_accuracy, teacher_kl, or
            module:function (min:module:function if lower is better).
        benchmarks: lm-eval tasks to run on both models: names, or task YAML files or folders. Each
            figure is reported as TASK/METRIC. It needs the extra benchmarks.
        confidence: How sure it must be that a model is better or worse: 0.5 to 0.999. 0: compare
            the bare figures.
        compare_published: Replace a model only by one that is shown to be better: true or false.
        gate_metric: What that comparison is by: a metric as in extra_metrics, or reward. auto:
            loss, or the objective's own, which is preference_accuracy, teacher_kl or reward.
        require: Floors that the model must meet on the held-out rows, such as
            macro_f1>=0.9,json_valid>=1,f1[fraud]>=0.8,loss<0.5, or on benchmarks, such as
            arc_easy/acc>=0.5.
        guard_dataset: Rows of other skills, which the model must not forget.
        max_forgetting: Relative rise in loss on guard_dataset, over the base's, that is tolerated.
        launcher: What starts the processes. The training is the same. One of: torchrun, accelerate,
            mpirun, deepspeed.
        num_nodes: Pods that train together.
        gpus_per_node: GPUs for each pod. auto: none on a cluster; elsewhere, those that are found.
        procs_per_node: Processes in each pod. auto: one a GPU, or one.
        job_kind: What runs the processes. job is an Indexed Job, which needs no operator; local is
            the step's own pod or machine. auto: the first that the cluster can run. One of: auto,
            trainjob, pytorchjob, mpijob, job, local.
        image: The job's image. Empty: that of the step itself.
        cpu: CPUs that each pod requests, such as 8 or 500m.
        memory: Memory of each pod, such as 64Gi.
        shm_size: Size of /dev/shm, through which a node's GPUs talk.
        gpu_resource: The resource name of a GPU.
        extra_resources: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value with
            commas between, or as JSON.
        image_pull_secrets: Secrets to pull the image with. Empty: those of the step.
        node_selector: Labels that a node must have. As name=value with commas between, or as JSON.
        tolerations: Kubernetes tolerations, as a JSON or YAML list.
        service_account: The pods' ServiceAccount. It needs no rights in Kubernetes. Empty: the
            step's, without its token, if only its role reaches the store's bucket.
        labels: For the job and its pods. As name=value with commas between, or as JSON.
        annotations: For the job and its pods. As name=value with commas between, or as JSON.
        env: Environment variables, such as NCCL_DEBUG=INFO. As name=value with commas between, or
            as JSON.
        priority_class: The pods' PriorityClass.
        fs_group: The group that owns the volume. auto: as in the step.
        queue: A Kueue LocalQueue, which admits all the pods together.
        training_runtime: The TrainingRuntime of a TrainJob.
        pod_patch: JSON or YAML merged into the pod template, for anything else. List items merge by
            name; the container is named node.
        max_restarts: Restarts after a lost pod or a stall. Never after bad input.
        stall_minutes: Restart a job, or fail a step, whose work makes no progress for so long.
        start_minutes: Give up on pods that have not started by then, apart from time in a queue.
        orphan_minutes: A job that no step has followed for so long saves and stops by itself.
        deadline_hours: End the job after this long. The next run resumes it.
        stop_seconds: Time that a job gets to save before it is killed.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        run_id: What labels this run's jobs. Empty: the id of the KFP run.
        run_settings: The output of check_settings. It sets each input that is left at its default.
        output: The folder that deliver will fill. A model that is there must be beaten too.

    Returns:
        gate: The folder with gate.json, from which report gives the verdict.
    """
    return GateOutputs(*run_step("gate", locals()))


class LaunchJobOutputs(NamedTuple):
    output: str


@component
def launch_job(
    command: list,
    num_nodes: int = 1,
    gpus_per_node: str = "auto",
    procs_per_node: str = "auto",
    job_kind: str = "auto",
    image: str = "",
    cpu: str = "",
    memory: str = "",
    shm_size: str = "8Gi",
    gpu_resource: str = "nvidia.com/gpu",
    extra_resources: str = "",
    image_pull_secrets: str = "",
    node_selector: str = "",
    tolerations: str = "",
    service_account: str = "",
    labels: str = "",
    annotations: str = "",
    env: str = "",
    priority_class: str = "",
    fs_group: str = "auto",
    queue: str = "",
    training_runtime: str = "kfp-finetune",
    pod_patch: str = "",
    max_restarts: int = 3,
    stall_minutes: float = 30.0,
    start_minutes: float = 60.0,
    orphan_minutes: float = 10.0,
    deadline_hours: float = 72.0,
    stop_seconds: int = 120,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    hf_secret: str = "kfp-finetune-hf",
    s3_secret: str = "kfp-finetune-s3",
    publish_secret: str = "kfp-finetune-publish",
    model: str = "",
    data: str = "",
    output: str = "",
    run_id: str = "",
) -> LaunchJobOutputs:
    """Run your own image and command on one or many nodes, followed, restarted and cleaned up.

    Args:
        command: The program and its arguments, such as ["torchrun", "/app/train.py"].
        num_nodes: Pods that train together.
        gpus_per_node: GPUs for each pod. auto: none on a cluster; elsewhere, those that are found.
        procs_per_node: Processes in each pod. auto: one a GPU, or one.
        job_kind: What runs the processes. job is an Indexed Job, which needs no operator; local is
            the step's own pod or machine. auto: the first that the cluster can run. One of: auto,
            trainjob, pytorchjob, mpijob, job, local.
        image: The job's image. Empty: that of the step itself.
        cpu: CPUs that each pod requests, such as 8 or 500m.
        memory: Memory of each pod, such as 64Gi.
        shm_size: Size of /dev/shm, through which a node's GPUs talk.
        gpu_resource: The resource name of a GPU.
        extra_resources: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value with
            commas between, or as JSON.
        image_pull_secrets: Secrets to pull the image with. Empty: those of the step.
        node_selector: Labels that a node must have. As name=value with commas between, or as JSON.
        tolerations: Kubernetes tolerations, as a JSON or YAML list.
        service_account: The pods' ServiceAccount. It needs no rights in Kubernetes. Empty: the
            step's, without its token, if only its role reaches the store's bucket.
        labels: For the job and its pods. As name=value with commas between, or as JSON.
        annotations: For the job and its pods. As name=value with commas between, or as JSON.
        env: Environment variables, such as NCCL_DEBUG=INFO. As name=value with commas between, or
            as JSON.
        priority_class: The pods' PriorityClass.
        fs_group: The group that owns the volume. auto: as in the step.
        queue: A Kueue LocalQueue, which admits all the pods together.
        training_runtime: The TrainingRuntime of a TrainJob.
        pod_patch: JSON or YAML merged into the pod template, for anything else. List items merge by
            name; the container is named node.
        max_restarts: Restarts after a lost pod or a stall. Never after bad input.
        stall_minutes: Restart a job, or fail a step, whose work makes no progress for so long.
        start_minutes: Give up on pods that have not started by then, apart from time in a queue.
        orphan_minutes: A job that no step has followed for so long saves and stops by itself.
        deadline_hours: End the job after this long. The next run resumes it.
        stop_seconds: Time that a job gets to save before it is killed.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        hf_secret: Name of the Secret with the key HF_TOKEN. It need not exist.
        s3_secret: Name of the Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. It
            need not exist.
        publish_secret: Name of the Secret with the keys OCI_USERNAME and OCI_PASSWORD, or
            MODEL_REGISTRY_TOKEN. It need not exist.
        model: The output of download_model. The command finds it in KFP_FINETUNE_MODEL.
        data: The output of download_dataset or prepare_dataset, in KFP_FINETUNE_DATA.
        output: A pvc://claim/path that a later run can continue in. Empty: a new folder.
        run_id: What labels this run's jobs. Empty: the id of the KFP run.

    Returns:
        output: The folder that the command found in KFP_FINETUNE_OUTPUT.
    """
    return LaunchJobOutputs(*run_step("launch_job", locals()))


class ListShardsOutputs(NamedTuple):
    Output: list[int]


@component
def list_shards(
    shard_count: int = 1,
    run_settings: str = "",
) -> ListShardsOutputs:
    """Give the values of shard_index, for a dsl.ParallelFor over prepare_dataset.

    Args:
        shard_count: Steps that tokenise the data side by side. Each uses all of its cores.
        run_settings: The output of check_settings. It sets each input that is left at its default.

    Returns:
        Output: From 0 to below shard_count.
    """
    return ListShardsOutputs(*run_step("list_shards", locals()))


class PrepareDatasetOutputs(NamedTuple):
    data: str


@component
def prepare_dataset(
    model: str,
    metrics: dsl.Output[dsl.Metrics],
    dataset: str = "",
    training_objective: str = "auto",
    prompt_column: str = "",
    response_column: str = "",
    prompt_template: str = "",
    response_template: str = "",
    text_column: str = "",
    extra_columns: str = "",
    good_label: str = "",
    system_prompt: str = "",
    row_system_prompt: str = "keep",
    train_on_input: bool = False,
    chat_template: str = "model",
    template_args: str = "",
    special_tokens: str = "text",
    on_bad_row: str = "fail",
    max_length: str = "auto",
    eval_fraction: float = 0.05,
    encoding: str = "",
    header: str = "auto",
    sheet: str = "",
    text_unit: str = "auto",
    mix: str = "",
    shard_count: int = 1,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    eval_dataset: str = "",
    shard_index: int = -1,
    run_settings: str = "",
    dataset_artifact: dsl.Input[dsl.Dataset] = None,
    eval_dataset_artifact: dsl.Input[dsl.Dataset] = None,
) -> PrepareDatasetOutputs:
    """Turn a dataset into Arrow token shards with a model's own chat template.

    Args:
        model: The output of download_model, or any model location.
        dataset: The output of download_dataset, or any dataset location.
        training_objective: What to learn from: answers (sft), pairs of a chosen and a rejected
            answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher (distill) or a
            grader (grpo). auto: dpo for rows that have only a pair, and otherwise sft. One of:
            auto, sft, dpo, ipo, orpo, simpo, kto, distill, grpo.
        prompt_column: The column with the user's message. Empty: recognise the usual names.
        response_column: The column with the answer to learn, or the chosen one. Goes with
            prompt_column.
        prompt_template: In place of prompt_column, text with columns in braces: {title}: {body}.
            alpaca: the instruction and the input under Alpaca's preamble.
        response_template: In place of response_column, text with columns in braces.
        text_column: A column to learn whole as plain text, where there are others.
        extra_columns: Columns in other roles, as system=persona,reasoning=notes. The roles are
            system, context, history, tools, reasoning, feedback, rejected and media. feedback=
            means none.
        good_label: The value of the feedback column that marks a good answer. Any other marks a bad
            one. Empty: recognise the usual words, such as true and false.
        system_prompt: A system message for every conversation, put before a row's own.
        row_system_prompt: Keep a row's own system messages, or drop them, so that system_prompt
            replaces them. One of: keep, drop.
        train_on_input: Learn every token of a conversation, and not only its answers.
        chat_template: The model's own template, or ours, which can write tools and system messages.
            One of: model, default.
        template_args: Variables for the chat template, as JSON, YAML or enable_thinking=false. A
            server must pass the same ones.
        special_tokens: Whether a special token that a row spells out, such as <|im_end|>, stays
            text or becomes that token. One of: text, control.
        on_bad_row: Stop at an unusable row, or drop and count it. One of: fail, skip.
        max_length: Most tokens in a row. auto: the longest row, up to the model's context.
        eval_fraction: Share of the rows held out when there is no separate evaluation set.
        encoding: The encoding of text files, such as cp1250. Empty: detect it.
        header: Whether a table has a header: true or false. Without one, its columns are 1, 2 and
            so on.
        sheet: The sheet of an xlsx file that has several.
        text_unit: What makes a row of a plain text file. auto: paragraphs if it has any, and they
            are not very long. One of: auto, paragraph, line, file.
        mix: More datasets to train on, each with its own columns and a weight:
            dataset=chat.jsonl,weight=0.2, or a list of such mappings in JSON or YAML.
        shard_count: Steps that tokenise the data side by side. Each uses all of its cores.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        eval_dataset: Separate rows to evaluate on. Empty: hold out part of the dataset.
        shard_index: Tokenise only this share of shard_count, from 0. -1: all rows, joining the
            shares that exist.
        run_settings: The output of check_settings. It sets each input that is left at its default.
        dataset_artifact: In place of dataset: an artifact of your own step.
        eval_dataset_artifact: In place of eval_dataset: an artifact of your own step.

    Returns:
        data: The folder of the training and held-out shards, with report.json. Empty for a share.
        metrics: Counts of rows.
    """
    return PrepareDatasetOutputs(*run_step("prepare_dataset", locals()))


class PublishOutputs(NamedTuple):
    report: str
    model: str
    status: str


@component
def publish(
    report: str,
    model_artifact: dsl.Output[dsl.Model],
    publish: bool = True,
    keep_versions: int = 5,
    publish_to: str = "",
    publish_public: bool = False,
    registry: str = "",
    launcher: str = "torchrun",
    num_nodes: int = 1,
    gpus_per_node: str = "auto",
    procs_per_node: str = "auto",
    job_kind: str = "auto",
    image: str = "",
    cpu: str = "",
    memory: str = "",
    shm_size: str = "8Gi",
    gpu_resource: str = "nvidia.com/gpu",
    extra_resources: str = "",
    image_pull_secrets: str = "",
    node_selector: str = "",
    tolerations: str = "",
    service_account: str = "",
    labels: str = "",
    annotations: str = "",
    env: str = "",
    priority_class: str = "",
    fs_group: str = "auto",
    queue: str = "",
    training_runtime: str = "kfp-finetune",
    pod_patch: str = "",
    max_restarts: int = 3,
    stall_minutes: float = 30.0,
    start_minutes: float = 60.0,
    orphan_minutes: float = 10.0,
    deadline_hours: float = 72.0,
    stop_seconds: int = 120,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    run_id: str = "",
    run_settings: str = "",
) -> PublishOutputs:
    """Make an accepted model the current version, and delete what old runs have left.

    Args:
        report: The output of report, which was given a gate.
        publish: Make an accepted model the current version: true or false.
        keep_versions: Newest versions to keep, beside the current and the served ones. 0: delete
            nothing from the store.
        publish_to: Also copy each version to s3://bucket/prefix, hf://org/name or
            oci://registry/repository.
        publish_public: Make a new Hub repository public, and allow one that is: true or false.
        registry: The URL of a Kubeflow Model Registry, to register each version in.
        launcher: What starts the processes. The training is the same. One of: torchrun, accelerate,
            mpirun, deepspeed.
        num_nodes: Pods that train together.
        gpus_per_node: GPUs for each pod. auto: none on a cluster; elsewhere, those that are found.
        procs_per_node: Processes in each pod. auto: one a GPU, or one.
        job_kind: What runs the processes. job is an Indexed Job, which needs no operator; local is
            the step's own pod or machine. auto: the first that the cluster can run. One of: auto,
            trainjob, pytorchjob, mpijob, job, local.
        image: The job's image. Empty: that of the step itself.
        cpu: CPUs that each pod requests, such as 8 or 500m.
        memory: Memory of each pod, such as 64Gi.
        shm_size: Size of /dev/shm, through which a node's GPUs talk.
        gpu_resource: The resource name of a GPU.
        extra_resources: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value with
            commas between, or as JSON.
        image_pull_secrets: Secrets to pull the image with. Empty: those of the step.
        node_selector: Labels that a node must have. As name=value with commas between, or as JSON.
        tolerations: Kubernetes tolerations, as a JSON or YAML list.
        service_account: The pods' ServiceAccount. It needs no rights in Kubernetes. Empty: the
            step's, without its token, if only its role reaches the store's bucket.
        labels: For the job and its pods. As name=value with commas between, or as JSON.
        annotations: For the job and its pods. As name=value with commas between, or as JSON.
        env: Environment variables, such as NCCL_DEBUG=INFO. As name=value with commas between, or
            as JSON.
        priority_class: The pods' PriorityClass.
        fs_group: The group that owns the volume. auto: as in the step.
        queue: A Kueue LocalQueue, which admits all the pods together.
        training_runtime: The TrainingRuntime of a TrainJob.
        pod_patch: JSON or YAML merged into the pod template, for anything else. List items merge by
            name; the container is named node.
        max_restarts: Restarts after a lost pod or a stall. Never after bad input.
        stall_minutes: Restart a job, or fail a step, whose work makes no progress for so long.
        start_minutes: Give up on pods that have not started by then, apart from time in a queue.
        orphan_minutes: A job that no step has followed for so long saves and stops by itself.
        deadline_hours: End the job after this long. The next run resumes it.
        stop_seconds: Time that a job gets to save before it is killed.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        run_id: What labels this run's jobs. Empty: the id of the KFP run.
        run_settings: The output of check_settings. It sets each input that is left at its default.

    Returns:
        report: The report with the version in it, for deliver.
        model: The folder of the current version. Empty after a rejection, or if none is made.
        status: succeeded, kept, rejected or unchanged.
        model_artifact: A reference to the accepted model. Its location is empty after a rejection.
    """
    return PublishOutputs(*run_step("publish", locals()))


class ReportOutputs(NamedTuple):
    report: str


@component
def report(
    training: str,
    evaluation: str,
    html: dsl.Output[dsl.HTML],
    min_improvement: float = 0.0,
    share_rows: bool = False,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    run_settings: str = "{}",
    gate: str = "",
    trials: str = "",
    gguf_export: str = "",
) -> ReportOutputs:
    """Judge a fine-tune and show it on one page: the change, the checks, the rows and the inputs.

    Args:
        training: The output of train.
        evaluation: The output of evaluate.
        min_improvement: Relative gain in held-out loss, or in the objective's own metric, below
            which the run is rejected (0.05 is 5 percent). 0: the model must only not be worse than
            its base.
        share_rows: Quote rows, answers and the system prompt in the report that KFP's UI shows to
            all who can see the run: true or false. The report in the output always has them.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        run_settings: The output of check_settings, or any JSON object of settings to list.
        gate: The output of gate. Empty: compare only with the base model.
        trials: The output search of tune, to show its trials.
        gguf_export: The output of export_gguf, to show its check and to publish and deliver it.

    Returns:
        report: The folder with result.json and report.html.
        html: The page, for the Visualizations tab. It quotes no row unless share_rows is true.
    """
    return ReportOutputs(*run_step("report", locals()))


class RunTorchtuneRecipeOutputs(NamedTuple):
    tuned_model: str


@component
def run_torchtune_recipe(
    model: str,
    data: str,
    num_nodes: int = 1,
    gpus_per_node: str = "auto",
    procs_per_node: str = "auto",
    job_kind: str = "auto",
    image: str = "",
    cpu: str = "",
    memory: str = "",
    shm_size: str = "8Gi",
    gpu_resource: str = "nvidia.com/gpu",
    extra_resources: str = "",
    image_pull_secrets: str = "",
    node_selector: str = "",
    tolerations: str = "",
    service_account: str = "",
    labels: str = "",
    annotations: str = "",
    env: str = "",
    priority_class: str = "",
    fs_group: str = "auto",
    queue: str = "",
    training_runtime: str = "kfp-finetune",
    pod_patch: str = "",
    max_restarts: int = 3,
    stall_minutes: float = 30.0,
    start_minutes: float = 60.0,
    orphan_minutes: float = 10.0,
    deadline_hours: float = 72.0,
    stop_seconds: int = 120,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    hf_secret: str = "kfp-finetune-hf",
    s3_secret: str = "kfp-finetune-s3",
    publish_secret: str = "kfp-finetune-publish",
    method: str = "lora",
    overrides: str = "",
    run_id: str = "",
    run_settings: str = "",
) -> RunTorchtuneRecipeOutputs:
    """Train with torchtune's own recipe and config for such a model, method and number of GPUs.

    Args:
        model: The output of download_model, or any model location.
        data: The output of prepare_dataset.
        num_nodes: Pods that train together.
        gpus_per_node: GPUs for each pod. auto: none on a cluster; elsewhere, those that are found.
        procs_per_node: Processes in each pod. auto: one a GPU, or one.
        job_kind: What runs the processes. job is an Indexed Job, which needs no operator; local is
            the step's own pod or machine. auto: the first that the cluster can run. One of: auto,
            trainjob, pytorchjob, mpijob, job, local.
        image: The job's image. Empty: that of the step itself.
        cpu: CPUs that each pod requests, such as 8 or 500m.
        memory: Memory of each pod, such as 64Gi.
        shm_size: Size of /dev/shm, through which a node's GPUs talk.
        gpu_resource: The resource name of a GPU.
        extra_resources: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value with
            commas between, or as JSON.
        image_pull_secrets: Secrets to pull the image with. Empty: those of the step.
        node_selector: Labels that a node must have. As name=value with commas between, or as JSON.
        tolerations: Kubernetes tolerations, as a JSON or YAML list.
        service_account: The pods' ServiceAccount. It needs no rights in Kubernetes. Empty: the
            step's, without its token, if only its role reaches the store's bucket.
        labels: For the job and its pods. As name=value with commas between, or as JSON.
        annotations: For the job and its pods. As name=value with commas between, or as JSON.
        env: Environment variables, such as NCCL_DEBUG=INFO. As name=value with commas between, or
            as JSON.
        priority_class: The pods' PriorityClass.
        fs_group: The group that owns the volume. auto: as in the step.
        queue: A Kueue LocalQueue, which admits all the pods together.
        training_runtime: The TrainingRuntime of a TrainJob.
        pod_patch: JSON or YAML merged into the pod template, for anything else. List items merge by
            name; the container is named node.
        max_restarts: Restarts after a lost pod or a stall. Never after bad input.
        stall_minutes: Restart a job, or fail a step, whose work makes no progress for so long.
        start_minutes: Give up on pods that have not started by then, apart from time in a queue.
        orphan_minutes: A job that no step has followed for so long saves and stops by itself.
        deadline_hours: End the job after this long. The next run resumes it.
        stop_seconds: Time that a job gets to save before it is killed.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        hf_secret: Name of the Secret with the key HF_TOKEN. It need not exist.
        s3_secret: Name of the Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. It
            need not exist.
        publish_secret: Name of the Secret with the keys OCI_USERNAME and OCI_PASSWORD, or
            MODEL_REGISTRY_TOKEN. It need not exist.
        method: Train a small LoRA or DoRA adapter, the same over 4-bit weights (q), or every
            weight. One of: lora, qlora, dora, qdora, full.
        overrides: As after tune run, with spaces between: optimizer.lr=1e-4 epochs=2.
        run_id: What labels this run's jobs. Empty: the id of the KFP run.
        run_settings: The output of check_settings. It sets each input that is left at its default.

    Returns:
        tuned_model: The last epoch's model, which evaluate takes.
    """
    return RunTorchtuneRecipeOutputs(*run_step("run_torchtune_recipe", locals()))


class ServeOutputs(NamedTuple):
    url: str


@component
def serve(
    name: str,
    serve_as: str = "",
    serve_gpus: int = 1,
    serve_cpu: str = "",
    serve_memory: str = "24Gi",
    serve_args: str = "",
    serve_account: str = "",
    serve_minutes: float = 30.0,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    compare_published: bool = True,
    run_settings: str = "",
) -> ServeOutputs:
    """Create or update a KServe InferenceService for the current version of a name.

    Args:
        name: The name that the model is published under.
        serve_as: A KServe InferenceService to point at the current version.
        serve_gpus: GPUs of each replica (nvidia.com/gpu).
        serve_cpu: CPUs of each replica, as its request and its limit, such as 8 or 500m. Empty:
            what the service has, at first its runtime's, which is 1 in KServe's own.
        serve_memory: Memory of each replica.
        serve_args: Arguments for the model server, as in a shell: '--max_model_len=32768
            --dtype=bfloat16'. Empty: what the service has, at first a context that fits the rows.
        serve_account: Its ServiceAccount, which for a bucket holds the credentials.
        serve_minutes: Time to wait for it to be ready. 0: do not wait.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        compare_published: Refuse a service that has the model of another name or another store.
        run_settings: The output of check_settings. It sets each input that is left at its default.

    Returns:
        url: Where it answers. Empty if it is not waited for.
    """
    return ServeOutputs(*run_step("serve", locals()))


class TrainOutputs(NamedTuple):
    training: str
    tuned_model: str


@component
def train(
    model: str,
    data: str,
    tuned_model_artifact: dsl.Output[dsl.Model],
    training_objective: str = "auto",
    method: str = "lora",
    init_adapter: str = "",
    lora_rank: int = 16,
    lora_alpha: str = "auto",
    lora_dropout: float = 0.0,
    lora_targets: str = "all",
    router_aux_loss_coef: str = "auto",
    export: str = "both",
    learning_rate: str = "auto",
    epochs: int = 3,
    max_steps: str = "auto",
    max_steps_per_epoch: str = "auto",
    batch_size: int = -1,
    seed: int = 0,
    optimizer: str = "adamw",
    lr_schedule: str = "cosine",
    warmup_steps: str = "auto",
    max_grad_norm: float = 1.0,
    weight_decay: float = 0.0,
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    momentum: float = 0.0,
    eval_steps: str = "auto",
    stop_metric: str = "loss",
    patience: int = 3,
    min_delta: float = 0.0,
    checkpoint_steps: str = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
    dtype: str = "auto",
    micro_batch_tokens: str = "auto",
    device_memory: str = "auto",
    compile: bool = True,
    parallelism: str = "auto",
    activation_checkpointing: str = "auto",
    cpu_offload: str = "auto",
    trainer_script: str = "",
    trainer_args: str = "",
    trainer_image: str = "",
    trainer_python: str = "",
    beta: str = "auto",
    sft_weight: float = 0.0,
    group_size: int = 8,
    temperature: float = 1.0,
    teacher: str = "",
    teacher_top_k: int = 64,
    grader: str = "",
    grader_seconds: float = 60.0,
    generate_samples: int = -1,
    generate_tokens: int = 100000,
    max_new_tokens: str = "auto",
    launcher: str = "torchrun",
    num_nodes: int = 1,
    gpus_per_node: str = "auto",
    procs_per_node: str = "auto",
    job_kind: str = "auto",
    image: str = "",
    cpu: str = "",
    memory: str = "",
    shm_size: str = "8Gi",
    gpu_resource: str = "nvidia.com/gpu",
    extra_resources: str = "",
    image_pull_secrets: str = "",
    node_selector: str = "",
    tolerations: str = "",
    service_account: str = "",
    labels: str = "",
    annotations: str = "",
    env: str = "",
    priority_class: str = "",
    fs_group: str = "auto",
    queue: str = "",
    training_runtime: str = "kfp-finetune",
    pod_patch: str = "",
    max_restarts: int = 3,
    stall_minutes: float = 30.0,
    start_minutes: float = 60.0,
    orphan_minutes: float = 10.0,
    deadline_hours: float = 72.0,
    stop_seconds: int = 120,
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    mlflow_uri: str = "",
    mlflow_experiment: str = "kfp-finetune",
    mlflow_secret: str = "kfp-finetune-mlflow",
    output: str = "",
    run_id: str = "",
    run_settings: str = "",
) -> TrainOutputs:
    """Fine-tune a model, stop when the held-out rows show no progress, and export the best step.

    Args:
        model: The output of download_model, or any model location.
        data: The output of prepare_dataset.
        training_objective: What to learn from: answers (sft), pairs of a chosen and a rejected
            answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher (distill) or a
            grader (grpo). auto: dpo for rows that have only a pair, and otherwise sft. One of:
            auto, sft, dpo, ipo, orpo, simpo, kto, distill, grpo.
        method: Train a small LoRA or DoRA adapter, the same over 4-bit weights (q), or every
            weight. One of: lora, qlora, dora, qdora, full.
        init_adapter: A PEFT adapter to continue from, at any model location. It keeps its shape;
            under method=full it is merged in first. published: that of the name's current version,
            if there is one.
        lora_rank: Rank of the adapter.
        lora_alpha: The adapter is scaled by lora_alpha / lora_rank. auto: twice the rank.
        lora_dropout: Dropout on the adapter's input.
        lora_targets: Linear layers to adapt: all, or names such as q_proj,v_proj. A mixture's
            experts are adapted only if named, as in all,experts.
        router_aux_loss_coef: Weight of a mixture's load-balancing loss. auto: that of the model's
            config if it sets output_router_logits, and otherwise 0.
        export: Write the merged model, the adapter, or all the method has. One of: both, merged,
            adapter.
        learning_rate: Peak learning rate. auto: 2e-4 for an adapter and 2e-5 for full, or less
            where the objective needs that.
        epochs: Passes over the training rows.
        max_steps: Optimiser steps, over as many epochs as they take. auto: epochs decides.
        max_steps_per_epoch: Where epochs decides, count an epoch as at most this many optimiser
            steps. auto: as many as its rows need.
        batch_size: Rows per optimiser step, over all processes. auto or -1: 8, or one for each GPU
            if there are more.
        seed: Seed of the row order and the adapter's start.
        optimizer: The update rule. One of: adamw, sgd.
        lr_schedule: How the learning rate falls after its warm-up. One of: cosine, linear,
            constant.
        warmup_steps: Steps in which the rate rises. auto: 5 percent of all.
        max_grad_norm: Gradients are clipped to this norm. 0: never.
        weight_decay: Decay of the trained matrices; not of norms and biases.
        adam_beta1: Memory of AdamW's mean.
        adam_beta2: Memory of its variance.
        adam_epsilon: Added to its denominator.
        momentum: Momentum of SGD.
        eval_steps: Optimiser steps between evaluations. auto: 4 to 20 evaluations in the run.
        stop_metric: What chooses the best checkpoint and counts as progress: loss, a metric as in
            extra_metrics, or reward. Most metrics generate answers at every evaluation.
        patience: Stop after this many evaluations without progress. 0: never stop early.
        min_delta: The gain in stop_metric that counts as progress.
        checkpoint_steps: Optimiser steps between checkpoints; one also follows every evaluation.
            auto: every 10 minutes.
        backend: What builds the network. auto: torchtune if it can do so exactly. nemo,
            torchtune_recipe and script train in place of our loop; all else then runs as under
            auto. One of: auto, torchtune, transformers, nemo, torchtune_recipe, script.
        trust_remote_code: Run the Python code that comes with the model: true or false.
        dtype: Precision of the computation and the export. auto: bf16 on a GPU that has it, fp16 on
            an older GPU, and fp32 on a CPU. One of: auto, bf16, fp16, fp32.
        micro_batch_tokens: Most tokens computed at once. Lower it to save memory; results stay the
            same. auto: as many as fit.
        device_memory: GB of memory for each process: its GPU's, or its share of the machine's.
            auto: as found, which on a cluster is only once the job has its GPUs.
        compile: On a GPU, use FlexAttention and torch.compile if they pass a check at the start:
            true or false.
        parallelism: ddp gives every process the whole model, hsdp every node, and fsdp shards it
            over all processes. auto: the first of these that fits. One of: auto, ddp, hsdp, fsdp.
        activation_checkpointing: Run each layer twice in place of keeping its activations: true or
            false. auto: if they would not fit.
        cpu_offload: Keep the weights and the optimiser in main memory, under fsdp: true or false.
            auto: if their shards would not fit the GPUs.
        trainer_script: The Python file that trains under backend=script: a path, or
            pvc://claim/train.py.
        trainer_args: The script's arguments, or key=value overrides of NeMo's or torchtune's
            config, with spaces between.
        trainer_image: The image of the trainer's job. All other jobs keep image. Empty: image.
        trainer_python: The trainer's Python, such as that of another virtual environment. Empty:
            ours, or on a cluster the image's python3.
        beta: A higher value keeps the model closer to where it started; under orpo, it is the
            weight of the preference. auto: 2 for simpo, and otherwise 0.1.
        sft_weight: Weight of the supervised loss on the chosen answers, which is added to that of a
            preference objective or of distill.
        group_size: Answers that grpo samples for each prompt.
        temperature: Temperature at which grpo samples them.
        teacher: The model that distill learns from, at any model location. It needs the same
            tokenizer as model.
        teacher_top_k: How many of the teacher's likeliest tokens are stored for each learned token.
            All others count as one.
        grader: Scores each answer, and is reported as reward, which grpo maximises: a built-in
            metric of one answer, or module:function, called with prompt, answer, reference and row.
        grader_seconds: Under grpo, the time after which a call of the grader counts as failed.
        generate_samples: Held-out rows of which both models answer every assistant turn. 0: none.
            auto or -1: all, as far as generate_tokens allows.
        generate_tokens: The budget of generate_samples=auto, in tokens of the references. A turn
            counts as at least 32.
        max_new_tokens: Most tokens in a generated answer. auto: a quarter more than the longest
            reference, and at least 32, or 256 for grpo.
        launcher: What starts the processes. The training is the same. One of: torchrun, accelerate,
            mpirun, deepspeed.
        num_nodes: Pods that train together.
        gpus_per_node: GPUs for each pod. auto: none on a cluster; elsewhere, those that are found.
        procs_per_node: Processes in each pod. auto: one a GPU, or one.
        job_kind: What runs the processes. job is an Indexed Job, which needs no operator; local is
            the step's own pod or machine. auto: the first that the cluster can run. One of: auto,
            trainjob, pytorchjob, mpijob, job, local.
        image: The job's image. Empty: that of the step itself.
        cpu: CPUs that each pod requests, such as 8 or 500m.
        memory: Memory of each pod, such as 64Gi.
        shm_size: Size of /dev/shm, through which a node's GPUs talk.
        gpu_resource: The resource name of a GPU.
        extra_resources: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value with
            commas between, or as JSON.
        image_pull_secrets: Secrets to pull the image with. Empty: those of the step.
        node_selector: Labels that a node must have. As name=value with commas between, or as JSON.
        tolerations: Kubernetes tolerations, as a JSON or YAML list.
        service_account: The pods' ServiceAccount. It needs no rights in Kubernetes. Empty: the
            step's, without its token, if only its role reaches the store's bucket.
        labels: For the job and its pods. As name=value with commas between, or as JSON.
        annotations: For the job and its pods. As name=value with commas between, or as JSON.
        env: Environment variables, such as NCCL_DEBUG=INFO. As name=value with commas between, or
            as JSON.
        priority_class: The pods' PriorityClass.
        fs_group: The group that owns the volume. auto: as in the step.
        queue: A Kueue LocalQueue, which admits all the pods together.
        training_runtime: The TrainingRuntime of a TrainJob.
        pod_patch: JSON or YAML merged into the pod template, for anything else. List items merge by
            name; the container is named node.
        max_restarts: Restarts after a lost pod or a stall. Never after bad input.
        stall_minutes: Restart a job, or fail a step, whose work makes no progress for so long.
        start_minutes: Give up on pods that have not started by then, apart from time in a queue.
        orphan_minutes: A job that no step has followed for so long saves and stops by itself.
        deadline_hours: End the job after this long. The next run resumes it.
        stop_seconds: Time that a job gets to save before it is killed.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        mlflow_uri: An MLflow server for the metrics. Empty: MLFLOW_TRACKING_URI.
        mlflow_experiment: The experiment there.
        mlflow_secret: On a cluster, the Secret with MLFLOW_TRACKING_TOKEN, or with
            MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD. It need not exist.
        output: A folder to append metrics.jsonl to while training. Empty: none.
        run_id: What labels this run's jobs. Empty: the id of the KFP run.
        run_settings: The output of check_settings. It sets each input that is left at its default.

    Returns:
        training: The folder with model/, adapter/, metrics.jsonl and training.json.
        tuned_model: The merged model, or the adapter under export=adapter. Empty if no
            checkpoint beat the base model.
        tuned_model_artifact: A reference to the same. Its metadata has the location.
    """
    return TrainOutputs(*run_step("train", locals()))


class TuneOutputs(NamedTuple):
    search: str
    training: str
    tuned_model: str
    data: str


@component
def tune(
    model: str,
    data: str,
    tuned_model_artifact: dsl.Output[dsl.Model],
    search: str = "",
    algorithm: str = "tpe",
    objective: str = "loss",
    max_trials: int = 10,
    parallel_trials: int = 1,
    max_failed_trials: int = 3,
    stop_trials: bool = True,
    trial_steps: str = "auto",
    retrain: bool = True,
    search_engine: str = "auto",
    training_objective: str = "auto",
    method: str = "lora",
    init_adapter: str = "",
    lora_rank: int = 16,
    lora_alpha: str = "auto",
    lora_dropout: float = 0.0,
    lora_targets: str = "all",
    router_aux_loss_coef: str = "auto",
    export: str = "both",
    learning_rate: str = "auto",
    epochs: int = 3,
    max_steps: str = "auto",
    max_steps_per_epoch: str = "auto",
    batch_size: int = -1,
    seed: int = 0,
    optimizer: str = "adamw",
    lr_schedule: str = "cosine",
    warmup_steps: str = "auto",
    max_grad_norm: float = 1.0,
    weight_decay: float = 0.0,
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    momentum: float = 0.0,
    eval_steps: str = "auto",
    stop_metric: str = "loss",
    patience: int = 3,
    min_delta: float = 0.0,
    checkpoint_steps: str = "auto",
    backend: str = "auto",
    trust_remote_code: bool = False,
    dtype: str = "auto",
    micro_batch_tokens: str = "auto",
    device_memory: str = "auto",
    compile: bool = True,
    parallelism: str = "auto",
    activation_checkpointing: str = "auto",
    cpu_offload: str = "auto",
    trainer_script: str = "",
    trainer_args: str = "",
    trainer_image: str = "",
    trainer_python: str = "",
    beta: str = "auto",
    sft_weight: float = 0.0,
    group_size: int = 8,
    temperature: float = 1.0,
    teacher: str = "",
    teacher_top_k: int = 64,
    grader: str = "",
    grader_seconds: float = 60.0,
    generate_samples: int = -1,
    generate_tokens: int = 100000,
    max_new_tokens: str = "auto",
    launcher: str = "torchrun",
    num_nodes: int = 1,
    gpus_per_node: str = "auto",
    procs_per_node: str = "auto",
    job_kind: str = "auto",
    image: str = "",
    cpu: str = "",
    memory: str = "",
    shm_size: str = "8Gi",
    gpu_resource: str = "nvidia.com/gpu",
    extra_resources: str = "",
    image_pull_secrets: str = "",
    node_selector: str = "",
    tolerations: str = "",
    service_account: str = "",
    labels: str = "",
    annotations: str = "",
    env: str = "",
    priority_class: str = "",
    fs_group: str = "auto",
    queue: str = "",
    training_runtime: str = "kfp-finetune",
    pod_patch: str = "",
    max_restarts: int = 3,
    stall_minutes: float = 30.0,
    start_minutes: float = 60.0,
    orphan_minutes: float = 10.0,
    deadline_hours: float = 72.0,
    stop_seconds: int = 120,
    mlflow_uri: str = "",
    mlflow_experiment: str = "kfp-finetune",
    mlflow_secret: str = "kfp-finetune-mlflow",
    pvc_name: str = "kfp-finetune",
    s3_endpoint: str = "",
    s3_region: str = "",
    extra_metrics: str = "",
    dataset: str = "",
    eval_dataset: str = "",
    output: str = "",
    run_id: str = "",
    run_settings: str = "",
) -> TuneOutputs:
    """Search for the best settings with Katib or Optuna, and export their model.

    Args:
        model: The output of download_model, or any model location.
        data: The output of prepare_dataset.
        search: The settings to vary, as name=values with commas between, or as JSON. Values are
            log(low,high), uniform(low,high), int(low,high), or values with commas between.
        algorithm: How the next trial's values are chosen. One of: random, grid, tpe, cmaes,
            bayesian.
        objective: What decides: loss, exact_match, contains, number, accuracy, json_valid,
            json_fields, tool_call, tool_name, chrf, rouge_l, macro_f1, preference_accuracy,
            teacher_kl, or module:function (min:module:function if lower is better).
        max_trials: Trials in all.
        parallel_trials: Trials at once, each with a job's full resources.
        max_failed_trials: Trials that may fail, as by diverging, before the search does.
        stop_trials: Stop a trial whose held-out loss is behind the median: true or false.
        trial_steps: Optimiser steps of a trial. auto: those of a whole run.
        retrain: After trials of trial_steps, train anew with the best settings, in full: true or
            false. false exports the short trial.
        search_engine: What runs the search. auto: Katib, where it can. One of: auto, katib, optuna.
        training_objective: What to learn from: answers (sft), pairs of a chosen and a rejected
            answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher (distill) or a
            grader (grpo). auto: dpo for rows that have only a pair, and otherwise sft. One of:
            auto, sft, dpo, ipo, orpo, simpo, kto, distill, grpo.
        method: Train a small LoRA or DoRA adapter, the same over 4-bit weights (q), or every
            weight. One of: lora, qlora, dora, qdora, full.
        init_adapter: A PEFT adapter to continue from, at any model location. It keeps its shape;
            under method=full it is merged in first. published: that of the name's current version,
            if there is one.
        lora_rank: Rank of the adapter.
        lora_alpha: The adapter is scaled by lora_alpha / lora_rank. auto: twice the rank.
        lora_dropout: Dropout on the adapter's input.
        lora_targets: Linear layers to adapt: all, or names such as q_proj,v_proj. A mixture's
            experts are adapted only if named, as in all,experts.
        router_aux_loss_coef: Weight of a mixture's load-balancing loss. auto: that of the model's
            config if it sets output_router_logits, and otherwise 0.
        export: Write the merged model, the adapter, or all the method has. One of: both, merged,
            adapter.
        learning_rate: Peak learning rate. auto: 2e-4 for an adapter and 2e-5 for full, or less
            where the objective needs that.
        epochs: Passes over the training rows.
        max_steps: Optimiser steps, over as many epochs as they take. auto: epochs decides.
        max_steps_per_epoch: Where epochs decides, count an epoch as at most this many optimiser
            steps. auto: as many as its rows need.
        batch_size: Rows per optimiser step, over all processes. auto or -1: 8, or one for each GPU
            if there are more.
        seed: Seed of the row order and the adapter's start.
        optimizer: The update rule. One of: adamw, sgd.
        lr_schedule: How the learning rate falls after its warm-up. One of: cosine, linear,
            constant.
        warmup_steps: Steps in which the rate rises. auto: 5 percent of all.
        max_grad_norm: Gradients are clipped to this norm. 0: never.
        weight_decay: Decay of the trained matrices; not of norms and biases.
        adam_beta1: Memory of AdamW's mean.
        adam_beta2: Memory of its variance.
        adam_epsilon: Added to its denominator.
        momentum: Momentum of SGD.
        eval_steps: Optimiser steps between evaluations. auto: 4 to 20 evaluations in the run.
        stop_metric: What chooses the best checkpoint and counts as progress: loss, a metric as in
            extra_metrics, or reward. Most metrics generate answers at every evaluation.
        patience: Stop after this many evaluations without progress. 0: never stop early.
        min_delta: The gain in stop_metric that counts as progress.
        checkpoint_steps: Optimiser steps between checkpoints; one also follows every evaluation.
            auto: every 10 minutes.
        backend: What builds the network. auto: torchtune if it can do so exactly. nemo,
            torchtune_recipe and script train in place of our loop; all else then runs as under
            auto. One of: auto, torchtune, transformers, nemo, torchtune_recipe, script.
        trust_remote_code: Run the Python code that comes with the model: true or false.
        dtype: Precision of the computation and the export. auto: bf16 on a GPU that has it, fp16 on
            an older GPU, and fp32 on a CPU. One of: auto, bf16, fp16, fp32.
        micro_batch_tokens: Most tokens computed at once. Lower it to save memory; results stay the
            same. auto: as many as fit.
        device_memory: GB of memory for each process: its GPU's, or its share of the machine's.
            auto: as found, which on a cluster is only once the job has its GPUs.
        compile: On a GPU, use FlexAttention and torch.compile if they pass a check at the start:
            true or false.
        parallelism: ddp gives every process the whole model, hsdp every node, and fsdp shards it
            over all processes. auto: the first of these that fits. One of: auto, ddp, hsdp, fsdp.
        activation_checkpointing: Run each layer twice in place of keeping its activations: true or
            false. auto: if they would not fit.
        cpu_offload: Keep the weights and the optimiser in main memory, under fsdp: true or false.
            auto: if their shards would not fit the GPUs.
        trainer_script: The Python file that trains under backend=script: a path, or
            pvc://claim/train.py.
        trainer_args: The script's arguments, or key=value overrides of NeMo's or torchtune's
            config, with spaces between.
        trainer_image: The image of the trainer's job. All other jobs keep image. Empty: image.
        trainer_python: The trainer's Python, such as that of another virtual environment. Empty:
            ours, or on a cluster the image's python3.
        beta: A higher value keeps the model closer to where it started; under orpo, it is the
            weight of the preference. auto: 2 for simpo, and otherwise 0.1.
        sft_weight: Weight of the supervised loss on the chosen answers, which is added to that of a
            preference objective or of distill.
        group_size: Answers that grpo samples for each prompt.
        temperature: Temperature at which grpo samples them.
        teacher: The model that distill learns from, at any model location. It needs the same
            tokenizer as model.
        teacher_top_k: How many of the teacher's likeliest tokens are stored for each learned token.
            All others count as one.
        grader: Scores each answer, and is reported as reward, which grpo maximises: a built-in
            metric of one answer, or module:function, called with prompt, answer, reference and row.
        grader_seconds: Under grpo, the time after which a call of the grader counts as failed.
        generate_samples: Held-out rows of which both models answer every assistant turn. 0: none.
            auto or -1: all, as far as generate_tokens allows.
        generate_tokens: The budget of generate_samples=auto, in tokens of the references. A turn
            counts as at least 32.
        max_new_tokens: Most tokens in a generated answer. auto: a quarter more than the longest
            reference, and at least 32, or 256 for grpo.
        launcher: What starts the processes. The training is the same. One of: torchrun, accelerate,
            mpirun, deepspeed.
        num_nodes: Pods that train together.
        gpus_per_node: GPUs for each pod. auto: none on a cluster; elsewhere, those that are found.
        procs_per_node: Processes in each pod. auto: one a GPU, or one.
        job_kind: What runs the processes. job is an Indexed Job, which needs no operator; local is
            the step's own pod or machine. auto: the first that the cluster can run. One of: auto,
            trainjob, pytorchjob, mpijob, job, local.
        image: The job's image. Empty: that of the step itself.
        cpu: CPUs that each pod requests, such as 8 or 500m.
        memory: Memory of each pod, such as 64Gi.
        shm_size: Size of /dev/shm, through which a node's GPUs talk.
        gpu_resource: The resource name of a GPU.
        extra_resources: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value with
            commas between, or as JSON.
        image_pull_secrets: Secrets to pull the image with. Empty: those of the step.
        node_selector: Labels that a node must have. As name=value with commas between, or as JSON.
        tolerations: Kubernetes tolerations, as a JSON or YAML list.
        service_account: The pods' ServiceAccount. It needs no rights in Kubernetes. Empty: the
            step's, without its token, if only its role reaches the store's bucket.
        labels: For the job and its pods. As name=value with commas between, or as JSON.
        annotations: For the job and its pods. As name=value with commas between, or as JSON.
        env: Environment variables, such as NCCL_DEBUG=INFO. As name=value with commas between, or
            as JSON.
        priority_class: The pods' PriorityClass.
        fs_group: The group that owns the volume. auto: as in the step.
        queue: A Kueue LocalQueue, which admits all the pods together.
        training_runtime: The TrainingRuntime of a TrainJob.
        pod_patch: JSON or YAML merged into the pod template, for anything else. List items merge by
            name; the container is named node.
        max_restarts: Restarts after a lost pod or a stall. Never after bad input.
        stall_minutes: Restart a job, or fail a step, whose work makes no progress for so long.
        start_minutes: Give up on pods that have not started by then, apart from time in a queue.
        orphan_minutes: A job that no step has followed for so long saves and stops by itself.
        deadline_hours: End the job after this long. The next run resumes it.
        stop_seconds: Time that a job gets to save before it is killed.
        mlflow_uri: An MLflow server for the metrics. Empty: MLFLOW_TRACKING_URI.
        mlflow_experiment: The experiment there.
        mlflow_secret: On a cluster, the Secret with MLFLOW_TRACKING_TOKEN, or with
            MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD. It need not exist.
        pvc_name: The PersistentVolumeClaim that holds the store.
        s3_endpoint: URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL, or else
            AWS.
        s3_region: Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.
        extra_metrics: Metrics to report for the run and its trials, beside those that fit the
            references: loss, exact_match, contains, number, accuracy, json_valid, json_fields,
            tool_call, tool_name, chrf, rouge_l, macro_f1, preference_accuracy, teacher_kl, or
            module:function (min:module:function if lower is better).
        dataset: What data was made from. Needed only to vary a setting of the data.
        eval_dataset: The same for its evaluation set.
        output: A folder for the best trial's metrics.jsonl. Empty: none.
        run_id: What labels this run's jobs. Empty: the id of the KFP run.
        run_settings: The output of check_settings. It sets each input that is left at its default.

    Returns:
        search: The folder with search.json, for report.
        training: As from train.
        tuned_model: As from train.
        tuned_model_artifact: As from train.
        data: The best trial's prepared data, for evaluate.
    """
    return TuneOutputs(*run_step("tune", locals()))
